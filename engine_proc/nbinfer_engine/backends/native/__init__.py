"""nbinfer's own model code, on its own kernels."""
