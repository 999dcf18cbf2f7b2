"""What people see: progress, rich displays, the crash card, the dashboard and the magics.

The client imports this package, so only `magics` and the modules that serve it may import IPython as they load.
"""
