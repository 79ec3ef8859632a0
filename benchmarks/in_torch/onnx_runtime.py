"""Run a PyTorch model in ONNX Runtime."""

import io
import warnings

import torch


class _Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def exported(model, inputs):
    """A step, with all of the runtime's optimisations and as many threads as PyTorch has."""
    import onnxruntime  # noqa: PLC0415 - no other contender needs it

    graph, arrays = io.BytesIO(), {f"input{n}": x.numpy() for n, x in enumerate(inputs)}
    with warnings.catch_warnings(action="ignore"):  # the older exporter is far quicker
        module = _Function(model).eval()
        torch.onnx.export(module, inputs, graph, input_names=list(arrays), dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(graph.getvalue(), options, ["CPUExecutionProvider"])
    return lambda: torch.from_numpy(session.run(None, arrays)[0])
