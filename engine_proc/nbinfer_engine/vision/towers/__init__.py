"""One module for each family, with a `Tower`: how an image becomes tokens, and how it becomes embeddings."""
