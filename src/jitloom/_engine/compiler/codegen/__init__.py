"""Writers that print a scheduled nest as C (`simd`) or CUDA (`simt`). They decide nothing."""
