"""HTML and progress. The client imports this package, so nothing here imports IPython as it loads."""
