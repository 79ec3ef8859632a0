"""The methods of `Var`, as a chain of mixins: one for each family, each extending the one before.

A method is also the function of its name (`jt.exp` is `Var.exp`), so its first parameter keeps
Jittor's name and may be any array. The mixins are generic in `V`, the class of their results, and
so need not import `Var`. They call each other through the class, as `Elementwise.cast(x, ...)`,
which a patch to `Var` does not redirect.
"""
