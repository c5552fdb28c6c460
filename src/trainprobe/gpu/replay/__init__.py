"""Records what a call did on the virtual GPU, and has the same effects without running it."""
