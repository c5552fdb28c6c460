"""Libraries that look past torch at the device, one module each."""
