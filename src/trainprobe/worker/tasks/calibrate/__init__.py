"""Measures a real device, in a worker, so that it can be simulated elsewhere."""
