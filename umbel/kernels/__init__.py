"""Kernels for attention, recurrent layers, the output head and token sampling.

Each device-specific kernel has a plain PyTorch version, which is the reference that it is tested against. Modules whose
names end in `_triton` are imported on demand, because only CUDA builds of torch include Triton.
"""
