"""The target and the options that several commands share."""
