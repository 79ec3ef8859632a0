"""Run exported models in ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime


class Session:
    """Takes and gives NumPy arrays, in the order of the model's inputs and outputs."""

    def __init__(self, path):
        onnx.checker.check_model(str(path), full_check=True)
        self.graph = onnx.load(str(path), load_external_data=False).graph
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self._session = onnxruntime.InferenceSession(str(path), options)

    def __call__(self, *arrays):
        names = [each.name for each in self.graph.input]
        return self._session.run(None, dict(zip(names, map(np.asarray, arrays), strict=True)))

    @property
    def ops(self):
        return [node.op_type for node in self.graph.node]

    def dims(self, name):
        (value,) = (each for each in (*self.graph.input, *self.graph.output) if each.name == name)
        return [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]
