"""How long a step and its input take."""
