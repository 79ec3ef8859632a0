"""Lazy execution: values and their pending graph, flushes, checks, and the `Executable`."""
