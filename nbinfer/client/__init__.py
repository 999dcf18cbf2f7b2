"""What runs in the user's own process. Nothing here imports torch or a tokenizer."""
