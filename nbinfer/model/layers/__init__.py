"""The parts that an architecture builds its layers from. They are plain data, and `nbinfer_engine.models` runs them.

`check`, the memory budget and the loader all read them, through four methods:

- `validate()` raises `NotNative` for what the kernels lack, and `ValueError` for nonsense.
- `tensors(scope)` declares the part's tensors, under Llama's names for them.
- `trials(scope)` tells the start-up check which kernels the part uses, and on which shapes.
- `working_width(scope)` is about how many values a row of a step holds while it passes through.
"""
