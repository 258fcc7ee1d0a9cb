"""Runs passes over the parts of a table."""
