"""The trial that takes a program to its end, for `data`, `program` and `learning`."""
