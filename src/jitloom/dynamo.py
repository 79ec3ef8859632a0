"""jitloom as a back end of the real PyTorch: `torch.compile(model, backend="jitloom")`."""

from jitloom._interop.dynamo.backend import Explanation, backend, explain

__all__ = ["Explanation", "backend", "explain"]
