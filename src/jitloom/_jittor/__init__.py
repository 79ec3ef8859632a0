"""Jittor's front end: signatures, defaults and state. The maths is in the engine."""
