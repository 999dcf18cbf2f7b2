"""The settings that users write, checked as they are made."""
