"""Images on the native backend: transformers' vision tower in front of our decoder."""
