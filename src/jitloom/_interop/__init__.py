"""Ways out of jitloom and into it: ONNX, native libraries, and the back end for PyTorch."""
