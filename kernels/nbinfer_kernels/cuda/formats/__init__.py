"""How each kind of weight lies on the card, and the Triton function that reads it. Every matmul goes through those."""
