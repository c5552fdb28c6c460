"""The process that runs the user's program and records what it does."""
