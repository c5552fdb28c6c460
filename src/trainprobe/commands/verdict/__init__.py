"""From trials to the memory verdict for one GPU."""
