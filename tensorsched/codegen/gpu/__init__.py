"""The emitter's parts for NVIDIA GPUs: kernels, their memory and their warps."""
