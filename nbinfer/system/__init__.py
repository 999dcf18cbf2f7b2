"""Every call whose form depends on the operating system."""
