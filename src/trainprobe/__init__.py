"""The pre-flight check for PyTorch training, with or without a GPU."""
