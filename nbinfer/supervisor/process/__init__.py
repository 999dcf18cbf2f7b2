"""Starting, watching and ending engine processes, and gathering the evidence of their crashes."""
