"""Speed, start-up and memory beside PyTorch and ONNX Runtime. Run `python -m benchmarks --help`.

`workloads` says what is measured, and `in_jitloom` and `in_torch` write each model. A `match`
measures one workload, with a `worker` process for each of the `contenders`. `results` keeps the
figures, `targets` judges them, and `report` renders them. To profile one step:

    from benchmarks.contenders import make_step
    from benchmarks.workloads import WORKLOADS

    step = make_step(WORKLOADS["ResNet-18 training"])  # imports no PyTorch
"""
