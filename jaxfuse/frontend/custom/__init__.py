"""Users' own CUDA: ops that fuse, and whole kernels."""
