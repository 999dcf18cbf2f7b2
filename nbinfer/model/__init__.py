"""Finding a model and reading what its files say about it, without torch."""
