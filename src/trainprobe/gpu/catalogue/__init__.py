"""What is known about each GPU."""
