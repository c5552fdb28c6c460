"""torch.compile on the virtual GPU."""
