"""The virtual GPU, and the only user of torch's private API."""
