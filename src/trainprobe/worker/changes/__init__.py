"""Changes to a program that are made from outside."""
