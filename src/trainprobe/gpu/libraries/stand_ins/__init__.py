"""What takes the place of libraries' native code. The libraries' own Python still runs."""
