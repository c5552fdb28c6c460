"""Plain data that travels between the parts: trials in, records out, results saved."""
