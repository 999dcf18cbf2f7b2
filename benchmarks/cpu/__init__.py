"""nbinfer beside llama.cpp and transformers on this processor, and each of its targets for speed."""
