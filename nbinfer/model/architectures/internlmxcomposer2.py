"""InternLM-XComposer2: InternLM2, with more tensors that only images use."""

from nbinfer.model.architectures.internlm2 import describe

__all__ = ["describe"]
