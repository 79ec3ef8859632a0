"""Write event files for TensorBoard, with the `tensorboard` package."""

from importlib.util import find_spec as _find_spec
from typing import TYPE_CHECKING, Any

from jitloom.torch._compat.absent import absent as _absent
from jitloom.torch.utils.tensorboard import _library, writer

if TYPE_CHECKING:
    from jitloom.torch.utils.tensorboard.writer import FileWriter, SummaryWriter

__all__ = ["FileWriter", "SummaryWriter"] if _find_spec("tensorboard") else []


def __getattr__(name: str) -> Any:
    if name not in ("FileWriter", "SummaryWriter"):
        return _absent(__name__)(name)
    _library.tensorboard("version")  # libraries take an ImportError here as the sign to do without
    return getattr(writer, name)
