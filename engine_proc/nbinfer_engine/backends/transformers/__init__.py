"""The backend for every other model: transformers' own code, under our scheduler and sampler."""
