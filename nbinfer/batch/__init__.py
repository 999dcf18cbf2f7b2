"""Durable batches: `Pipeline.map`, and what `nbinfer batch` and `nbinfer.ray.map` share with it."""
