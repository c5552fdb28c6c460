"""The worker's side of `check`: one module for each check, and the trials that run them."""
