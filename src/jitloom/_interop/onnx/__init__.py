"""The ONNX exporter. Only these modules import the `onnx` package, which is an extra."""
