"""As in lmdeploy."""

from nbinfer.protocol.messages import IMAGE_TOKEN

__all__ = ["IMAGE_TOKEN"]
