"""An interpreter of Python's syntax trees, which runs a function once to capture it.

Whatever it does not know to be safe raises `Uncapturable` before it happens.
"""
