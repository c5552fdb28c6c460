"""A model of PyTorch's CUDA caching allocator: addresses and sizes, without any memory."""
