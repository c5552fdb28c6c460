"""A model's decoding step, learned from three in a row and then done without the model."""
