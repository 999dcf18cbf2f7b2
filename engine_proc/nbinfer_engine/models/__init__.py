"""Forward passes. They know nothing of weight formats or devices."""
