"""The supervisor's side of each command. Nothing here imports torch."""
