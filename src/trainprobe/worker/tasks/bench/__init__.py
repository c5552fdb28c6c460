"""The worker's side of `bench`: what is timed, how a mode is switched on, and the measuring."""
