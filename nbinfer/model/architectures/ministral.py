"""Ministral: Mistral, whose `layer_types` transformers reads under this name."""

from nbinfer.model.architectures.mistral import describe

__all__ = ["describe"]
