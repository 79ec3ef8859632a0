"""Models as `transformers` publishes them, beside the runtimes that users pick for speed.

Run `python -m benchmarks.published --help`. To profile one step:

    from benchmarks.published.contenders import make_step

    step = make_step("ResNet-50, batch 1", "jitloom-compile")
"""
