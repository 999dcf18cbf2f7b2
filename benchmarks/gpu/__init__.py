"""Checks, times and profiles nbinfer on an NVIDIA GPU, beside its peers: `python -m benchmarks.gpu`."""
