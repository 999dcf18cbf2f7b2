"""What people see: progress, rich displays, the crash card, the dashboard and the magics.

The client imports this package, so only `magics`, `commands`, `completion` and `dashboard` may import IPython or
ipywidgets as they load.
"""
