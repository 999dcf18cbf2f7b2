"""Crash reports: recording the evidence, explaining it, and laying it out for reading."""
