"""Generation, whose every token has new shapes, so that replay alone would skip none of it."""
