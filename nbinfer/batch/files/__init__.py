"""The files that `nbinfer batch` reads and writes."""
