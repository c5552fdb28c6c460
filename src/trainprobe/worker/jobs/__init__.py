"""The built-in training loop and the ready-made jobs that it runs."""
