"""What might make a run fit: one file for each remedy, which simulates its change."""
