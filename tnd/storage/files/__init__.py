"""Paths and URLs, patterns of them, and scratch space."""
