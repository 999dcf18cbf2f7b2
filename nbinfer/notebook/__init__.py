"""The magics and the dashboard."""
