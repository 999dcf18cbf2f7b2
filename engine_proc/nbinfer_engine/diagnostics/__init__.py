"""Choosing, checking and watching kernels, and injecting faults."""
