"""What the doubles of the cuda-bindings modules have in common."""

import importlib
import inspect


def gives(count):
    """Marks a function that has results. A failed call returns None for each."""

    def mark(function):
        function.result_count = count
        return function

    return mark


class Bindings:
    """Stands for a module: its functions are the methods of `double`, and its types are real."""

    def __init__(self, name, double, call, status_named):
        self._real = importlib.import_module(f"cuda.bindings.{name}")
        self._double, self._call, self._status_named = double, call, status_named

    def __getattr__(self, name):
        real = getattr(self._real, name)
        if not inspect.isroutine(real):
            return real
        if not hasattr(self._double, name):
            raise NotImplementedError(f"{name} has no double in tests/emulated_gpu.")
        method = getattr(self._double, name)
        count = getattr(method, "result_count", 0)

        def function(*args):
            status, result = self._call(name, method, args)
            results = [None] * count if status or not count else [result] if count == 1 else result
            return self._status_named(status), *results

        return function
