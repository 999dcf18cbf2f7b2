"""Starting, watching and ending engine processes."""
