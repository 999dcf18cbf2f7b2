"""From hidden rows to tokens."""
