"""Parts that the descriptions of several commands share."""
