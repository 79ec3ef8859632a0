"""NVIDIA GPUs: CUDA C compiled by NVRTC, with contractions handed to cuBLAS and cuDNN."""
