"""The state of a capture: recorded ops, guards, side effects, and SSA form for control flow.

A capture changes no external object. It works on proxies and buffered writes, so it can be dropped
at any point.
"""
