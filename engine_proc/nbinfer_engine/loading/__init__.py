"""Loading weights onto a device. What the files mean is known to `nbinfer.model`."""
