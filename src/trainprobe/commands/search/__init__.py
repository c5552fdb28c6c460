"""The search for the largest size that fits."""
