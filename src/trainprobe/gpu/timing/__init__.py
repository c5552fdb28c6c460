"""The time model: how long recorded operators would take on a card."""
