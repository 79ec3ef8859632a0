"""The state of a capture: what was recorded, what was read from outside, and paths that join.

A capture changes nothing outside itself. It works on proxies and overlays, so it can be dropped
at any point.
"""
