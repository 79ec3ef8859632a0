"""The one table of what libraries name as they are imported, and jitloom does not have.

A row is a module under `torch` and its names. A module that has no file, and its parents, can be
imported all the same. A real definition wins over a row. The spelling of a name gives its kind:

    Name        a class to annotate with, test for and extend; making an instance raises
    Name.X      the same, with a member for a default argument or the key of a table
    NameError   an exception to catch, as is NameException; a NameWarning can be filtered
    name        a function that raises
    name?       a question about an absent tool, to which the answer is False
    name=0      a setting of an absent tool, with its value
    @name       a decorator that marks code for an absent tool, and so returns it as it is
    @name()     a registration with an absent tool, as a call or as a decorator with arguments

Leave out a name that libraries probe with `hasattr` or `try`: they would take it for the feature.
"""

PLACEHOLDERS = {
    "": (
        "BFloat16Storage BoolStorage ByteStorage CharStorage DoubleStorage FloatStorage Future "
        "Graph HalfStorage IntStorage LongStorage Node PyTorchFileReader ScriptFunction "
        "ScriptModule ScriptObject ShortStorage Storage SymBool SymFloat SymInt TypedStorage "
        "Value has_mkl=False has_openmp=False"
    ),
    "_C": "Graph Node ScriptFunction ScriptModule Value",
    "_C._distributed_c10d": "Reducer",
    "_custom_ops": "get_ctx",
    "_dynamo": "OptimizedModule",
    "_dynamo.eval_frame": "OptimizedModule",
    "_dynamo.exc": "TorchDynamoException",
    "_dynamo.utils": "is_compile_supported",
    "_inductor.config": "",
    "_jit_internal": "@_copy_to_script_wrapper",
    "_subclasses": "FakeTensor FakeTensorMode",
    "_subclasses.fake_tensor": "FakeTensor FakeTensorMode is_fake?",
    "_tensor_str": "PRINT_OPTS _tensor_str",
    "ao.nn.quantized": "FloatFunctional",
    "ao.quantization": (
        "DeQuantStub FakeQuantize MinMaxObserver QConfig QuantStub convert fuse_modules "
        "get_default_qconfig prepare prepare_qat"
    ),
    "autograd.profiler": "emit_itt emit_nvtx",
    "backends": "flags_frozen?",
    "backends.mkl": "is_available?",
    "backends.mps": "is_macos13_or_newer? is_macos_or_newer?",
    "backends.nnpack": "is_available?",
    "backends.openmp": "is_available?",
    "backends.opt_einsum": "enabled=False is_available?",
    "backends.quantized": "engine='none' supported_engines=['none']",
    "cuda": "CUDAGraph graph graph_pool_handle make_graphed_callables",
    "distributed": (
        "DeviceMesh DistBackendError DistError FileStore Store TCPStore init_device_mesh "
        "is_ucc_available? is_xccl_available?"
    ),
    "distributed._composable.fsdp": "FSDPModule MixedPrecisionPolicy fully_shard",
    "distributed._functional_collectives": (
        "AsyncCollectiveTensor all_to_all_single_autograd wait_tensor"
    ),
    "distributed._tensor": "DTensor DeviceMesh Replicate Shard distribute_tensor",
    "distributed._tensor.experimental": "implicit_replication",
    "distributed.algorithms._checkpoint.checkpoint_wrapper": (
        "CheckpointImpl.NO_REENTRANT CheckpointWrapper apply_activation_checkpointing "
        "checkpoint_wrapper"
    ),
    "distributed.algorithms.ddp_comm_hooks.default_hooks": (
        "bf16_compress_hook bf16_compress_wrapper fp16_compress_hook fp16_compress_wrapper"
    ),
    "distributed.algorithms.ddp_comm_hooks.post_localSGD_hook": "PostLocalSGDState",
    "distributed.algorithms.ddp_comm_hooks.powerSGD_hook": (
        "PowerSGDState batched_powerSGD_hook powerSGD_hook"
    ),
    "distributed.algorithms.join": "Join Joinable JoinHook",
    "distributed.checkpoint": "FileSystemReader FileSystemWriter load save",
    "distributed.device_mesh": "DeviceMesh init_device_mesh",
    "distributed.fsdp": (
        "BackwardPrefetch.BACKWARD_PRE CPUOffload CPUOffloadPolicy FSDPModule FullStateDictConfig "
        "FullyShardedDataParallel MixedPrecision MixedPrecisionPolicy OffloadPolicy "
        "ShardingStrategy.FULL_SHARD StateDictType.FULL_STATE_DICT fully_shard"
    ),
    "distributed.fsdp.fully_sharded_data_parallel": "FullyShardedDataParallel",
    "distributed.fsdp.wrap": (
        "ModuleWrapPolicy lambda_auto_wrap_policy size_based_auto_wrap_policy "
        "transformer_auto_wrap_policy"
    ),
    "distributed.optim": "DistributedOptimizer PostLocalSGDOptimizer",
    "distributed.rpc": "",
    "distributed.tensor": "DTensor distribute_tensor",
    "distributed.tensor._utils": "compute_local_shape_and_global_offset",
    "distributed.tensor.experimental": "implicit_replication",
    "distributed.tensor.parallel": (
        "ColwiseParallel RowwiseParallel SequenceParallel parallelize_module"
    ),
    "distributed.tensor.placement_types": "_StridedShard",
    "futures": "Future collect_all wait_all",
    "fx": (
        "Graph GraphModule Interpreter Node Proxy Tracer Transformer replace_pattern "
        "symbolic_trace @wrap"
    ),
    "fx._symbolic_trace": "is_fx_tracing?",
    "fx.graph": "Graph",
    "fx.graph_module": "GraphModule _CodeOnlyModule _USER_PRESERVED_ATTRIBUTES_KEY _copy_attr",
    "fx.node": "Argument Node Target map_arg",
    "fx.proxy": "Proxy",
    "hub": "help list load",
    "jit": (
        "Error Future RecursiveScriptModule TopLevelTracedModule TracerWarning freeze "
        "optimize_for_inference trace_module"
    ),
    "multiprocessing": "spawn start_processes",
    "nn.attention.flex_attention": "AuxRequest",
    "nn.parallel": "gather parallel_apply replicate scatter",
    "nn.parallel.scatter_gather": "gather scatter scatter_kwargs",
    "nn.quantized": "FloatFunctional",
    "onnx": "OnnxExporterError @register_custom_op_symbolic()",
    "onnx.symbolic_helper": "@parse_args()",
    "onnx.symbolic_opset11": "",
    "quantization": (
        "DeQuantStub QuantStub convert fuse_modules get_default_qconfig prepare prepare_qat"
    ),
    "quasirandom": "SobolEngine",
    "serialization": "SourceChangeWarning",
    "sparse": "DoubleTensor HalfTensor LongTensor",
    "storage": "TypedStorage",
    "utils._python_dispatch": "TorchDispatchMode",
    "utils.checkpoint": (
        "CheckpointError CheckpointPolicy.MUST_SAVE CheckpointPolicy.PREFER_RECOMPUTE "
        "create_selective_checkpoint_contexts"
    ),
    "utils.cpp_extension": (
        "BuildExtension CUDAExtension CUDA_HOME=None CppExtension load load_inline"
    ),
    "utils.data": "IterDataPipe MapDataPipe",
    "utils.deterministic": "fill_uninitialized_memory=False",
    "utils.mobile_optimizer": "optimize_for_mobile",
    "xpu": "is_bf16_supported? is_initialized?",
}
