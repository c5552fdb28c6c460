"""The device that stands in for CUDA: its tensors, their values, and its disguise."""
