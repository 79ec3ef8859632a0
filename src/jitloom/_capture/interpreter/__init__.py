"""An interpreter of Python syntax trees, which runs a function once to capture it.

Whatever it does not know to be safe raises `GraphBreak` before it happens. From the top: `calls`,
`statements` and `expressions` walk the tree; `builtins`, `operators` and `attributes` implement the
object model, and call back through `Trace.call`.
"""
