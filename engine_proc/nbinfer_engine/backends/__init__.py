"""The two ways to run a model."""
