"""One process among the several of a pipeline: its device, its collectives, and the steps that it follows."""
