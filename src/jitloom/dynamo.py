"""jitloom as a back end of the real PyTorch: `torch.compile(model, backend="jitloom")`."""

from jitloom._interop.dynamo.backend import Explanation, backend, explain
from jitloom._pickle_paths import set_public_module as _set_public_module

__all__ = ["Explanation", "backend", "explain"]
_set_public_module(globals())
