"""Checks, times and profiles nbinfer on an NVIDIA card, beside its peers: `python -m benchmarks.gpu`."""
