"""Qwen2.5-VL differs from Qwen2-VL only in its vision tower."""

from nbinfer.model.architectures.qwen2_vl import describe

__all__ = ["describe"]
