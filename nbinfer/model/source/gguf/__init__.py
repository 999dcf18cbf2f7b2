"""A GGUF file as a model's source. `view` gives it the folder that the rest of nbinfer expects."""
