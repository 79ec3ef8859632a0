"""Reading the pickles of one file, which are trusted or not."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial, reduce
from typing import Any, BinaryIO

import numpy as np

from jitloom.checkpoint._context import ITEM_BYTES, Context, Survey
from jitloom.checkpoint._errors import CheckpointError, UntrustedError, brief, damaged, truncated
from jitloom.checkpoint._placeholders import Placeholder
from jitloom.checkpoint._safe_globals import dill_functions, numpy_functions, python_functions
from jitloom.checkpoint._tensor import FileTensor
from jitloom.checkpoint._torch_objects import CONSTANTS, Storage, TorchObjects
from jitloom.checkpoint._unpickler import AwaitingState, Builder, full_name, unpickle

_VARS = ("jittor.Var", "jittor_core.Var", "jittor.jittor_core.Var")
_OWN_VARS = ("jitloom.Var", "jitloom._var.tensor.Var")  # stored name
_SUBCLASSED = ("torch._tensor._rebuild_from_type_v2", "torch._tensor._rebuild_from_type")
_PARAMETER = "torch._utils._rebuild_parameter"
_TENSOR_CLASSES = ("torch.Tensor", "torch.nn.parameter.Buffer")
_HARMLESS = (
    *("collections.OrderedDict", "collections.Counter", "_codecs.encode"),
    *("builtins.set", "builtins.complex"),
)
MAX_NAMES_SHOWN = 8


def _no_storages(_: Any) -> Any:
    raise CheckpointError(
        "It refers to storages that it does not hold, as a data.pkl does that was taken out of "
        "its zip.",
        hint="Load the whole checkpoint, without unzipping it.",
    )


def _untrusted(names: str) -> UntrustedError:
    return UntrustedError(
        f"It needs {names}, and no code is imported for a file that is not trusted.",
        hint="If you trust it, use serialization.safe_globals, or pass weights_only=False.",
    )


class Pickles:
    def __init__(self, context: Context) -> None:
        self.context = context
        self._torch = TorchObjects(context)
        self._builder = builder = Builder(context, {**CONSTANTS, **context.dialect.constants})
        self._foreign = self._torch.functions() | dict.fromkeys(_VARS, self._var)
        self._foreign |= context.dialect.functions
        """What stands in for PyTorch and Jittor, which are not imported even for trusted files."""
        builder.functions = python_functions(builder) | numpy_functions(builder)
        builder.functions |= dill_functions(builder) | self._foreign
        builder.functions |= dict.fromkeys(_OWN_VARS, self._var)
        for name in _SUBCLASSED:
            builder.functions[name] = partial(self._subclassed, builder.call)
            self._foreign[name] = partial(self._subclassed, lambda build, args: build(*args))
        self.allow(f"{_PARAMETER}_with_state", self._parameter_with_state)
        self._attached: list[Any] = []
        """The classes and attributes of tensors, which a survey of the content does not reach."""

    def allow(self, name: str, function: Callable[..., Any]) -> None:
        self._builder.functions[name] = self._foreign[name] = function

    def read(self, stream: BinaryIO, persistent: Callable[[Any], Any] = _no_storages) -> Any:
        if not self.context.trusted and not self.context.dialect.allowed:
            return unpickle(stream, self._builder, persistent)
        try:
            return _trusting(stream, self._foreign, persistent, self.context).load()
        except UntrustedError:
            raise
        except (EOFError, pickle.UnpicklingError) as error:
            raise truncated(f"its pickle cannot be read ({error})") from error

    def finish(self, content: Any) -> Any:
        """Check the content as a whole, once all of the file has been read."""
        if self.context.trusted:
            return content
        surveys = Survey(content), Survey(self._attached)
        items, leaves = sum(x.items for x in surveys), [y for x in surveys for y in x.leaves]
        self.context.budget.spend(ITEM_BYTES * items, "containers that it repeats")
        if any(isinstance(leaf, AwaitingState) for leaf in leaves):
            raise damaged("a NumPy object in its pickle has no state")
        if any(isinstance(leaf, Storage) for leaf in leaves):
            raise CheckpointError("It holds a bare storage, which is part of no tensor.")
        if names := sorted({x.name for x in leaves if isinstance(x, Placeholder)}):
            shown = ", ".join(map(brief, names[:MAX_NAMES_SHOWN]))
            if self.context.dialect.refuses_unknown:
                raise _untrusted(shown)
            self.context.notes.append(
                f"Inert placeholders stand for {shown}"
                f"{' and more' * (len(names) > MAX_NAMES_SHOWN)}, since no code is imported "
                "unless weights_only=False."
            )
        return content

    def close(self) -> None:
        """Break the cycles through these tables, so that a dropped tensor is freed at once."""
        self._builder.functions.clear()
        self._foreign.clear()

    def _subclassed(self, call: Any, build: Any, kind: Any, args: Any, state: Any) -> Any:
        return self._restored(call(build, args), kind, state)

    def _parameter_with_state(self, data: Any, requires_grad: Any, _: Any, state: Any) -> Any:
        return self._restored(self._foreign[_PARAMETER](data, requires_grad), None, state)

    def _restored(self, tensor: Any, kind: Any, state: Any) -> Any:
        restore = self.context.dialect.restore
        if restore is None:
            return tensor
        self._attached += kind, state
        return tensor if isinstance(kind, Placeholder) else restore(tensor, kind, state)

    def _var(self, data: Any, *_: Any) -> Any:
        if not isinstance(data, np.ndarray | np.generic):
            raise damaged("a Var in its pickle has no array")
        return self.context.make(FileTensor.of(np.asarray(data)))


def _trusting(
    stream: BinaryIO, foreign: dict[str, Any], persistent: Callable[[Any], Any], context: Context
) -> Any:
    """Imports whatever a trusted file names; for another file, only what the user allows."""
    dialect = context.dialect
    known = CONSTANTS | foreign | dict.fromkeys(_TENSOR_CLASSES, FileTensor)
    known |= {**dialect.constants, **dialect.allowed}
    if context.trusted:  # as dill spells them
        known["builtins.NoneType"] = type(None)
        known["builtins.__main__"] = vars(sys.modules["__main__"])

    def find(usual: Callable[[str, str], Any], module: str, name: str) -> Any:
        whole = full_name(module, name)
        if whole in known:
            return known[whole]
        if module.partition(".")[0] == "torch":
            module = dialect.package + module.removeprefix("torch")
        if not context.trusted and whole not in _HARMLESS:
            # One of jitloom's own may be allowed under another of its paths.
            namesakes = [x for x in dialect.allowed.values() if getattr(x, "__name__", "") == name]
            if namesakes and module.startswith("jitloom.") and "__" not in module:
                with suppress(ImportError, AttributeError):
                    if (found := usual(module, name)) in namesakes:
                        return found
            raise _untrusted(brief(whole))
        if whole.startswith("pathlib."):  # a path of another system or of a later Python
            return usual("pathlib", f"Pure{name}" if name == "WindowsPath" else name)
        outer, *inner = name.split(".")  # protocol 2 would not look into a class
        return reduce(getattr, inner, usual(module, outer))

    options = {"encoding": "latin1", **dialect.unpickler_options}
    unpickler = _hooked(dialect.unpickler)(stream, **options)
    unpickler.hooks = find, persistent
    return unpickler


@lru_cache(maxsize=8)
def _hooked(base: type[Any]) -> type[Any]:
    """A class is freed only by the cycle collector, so it must hold nothing of one load."""

    class Hooked(base):  # type: ignore[misc]
        def find_class(self, module: str, name: str) -> Any:
            return self.hooks[0](super().find_class, module, name)

        def persistent_load(self, pid: Any) -> Any:
            return self.hooks[1](pid)

    return Hooked
