"""Runs Inductor's passes, partitioner and scheduler in a process of its own, with no driver."""
