"""How each kind of weight lies on the GPU, and the Triton function that reads it. Every matmul goes through those."""
