"""Images on the native backend: a vision tower in front of our decoder."""
