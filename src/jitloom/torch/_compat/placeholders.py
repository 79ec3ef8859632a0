"""The one table of what libraries name as they are imported, and jitloom does not have.

A row is a module under `torch` and its names. A module that has no file, and its parents, can be
imported all the same. A real definition wins over a row. The spelling of a name gives its kind:

    Name        a class to annotate with, test for and extend; making an instance raises
    Name.X      the same, with a member for a default argument or the key of a table
    NameError   an exception to catch, as is NameException
    name        a function that raises
    @name       a decorator that marks code for an absent tool, and so returns it as it is
    @name()     a registration with an absent tool, as a call or as a decorator with arguments

Leave out a name that libraries probe with `hasattr` or `try`: they would take it for the feature.
"""

PLACEHOLDERS = {
    "": "PyTorchFileReader ScriptModule SymBool SymFloat SymInt",
    "_C": "Graph Value",
    "_custom_ops": "get_ctx",
    "_dynamo": "OptimizedModule",
    "_dynamo.eval_frame": "OptimizedModule",
    "_dynamo.utils": "is_compile_supported",
    "_tensor_str": "PRINT_OPTS _tensor_str",
    "ao.quantization": "DeQuantStub QuantStub",
    "autograd.profiler": "emit_nvtx",
    "cuda": "CUDAGraph graph",
    "distributed": "DeviceMesh all_to_all_single get_process_group_ranks init_device_mesh",
    "distributed._composable.fsdp": "fully_shard",
    "distributed._functional_collectives": (
        "AsyncCollectiveTensor all_to_all_single_autograd wait_tensor"
    ),
    "distributed.algorithms.join": "Join Joinable JoinHook",
    "distributed.device_mesh": "DeviceMesh init_device_mesh",
    "distributed.fsdp": (
        "CPUOffload CPUOffloadPolicy FSDPModule FullyShardedDataParallel MixedPrecision "
        "MixedPrecisionPolicy OffloadPolicy ShardingStrategy fully_shard"
    ),
    "distributed.fsdp.fully_sharded_data_parallel": "FullyShardedDataParallel",
    "distributed.fsdp.wrap": "transformer_auto_wrap_policy",
    "distributed.nn": "all_gather",
    "distributed.nn.functional": "all_gather",
    "distributed.rpc": "",
    "distributed.tensor": "DTensor Partial Placement Replicate Shard distribute_tensor",
    "distributed.tensor._utils": "compute_local_shape_and_global_offset",
    "distributed.tensor.placement_types": "Partial Placement Replicate Shard _StridedShard",
    "export": "Dim ExportedProgram export load save",
    "futures": "Future",
    "fx": "Graph GraphModule Interpreter Node Proxy Tracer symbolic_trace @wrap",
    "fx.graph_module": "GraphModule _CodeOnlyModule _USER_PRESERVED_ATTRIBUTES_KEY _copy_attr",
    "fx.node": "Node Target",
    "fx.proxy": "Proxy",
    "nn.attention.flex_attention": "AuxRequest",
    "onnx": "export @register_custom_op_symbolic()",
    "onnx.symbolic_helper": "@parse_args()",
    "onnx.symbolic_opset11": "",
    "utils._python_dispatch": "TorchDispatchMode",
}
