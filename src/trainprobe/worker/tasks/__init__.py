"""What a worker does with its target: one module or folder for each task."""
