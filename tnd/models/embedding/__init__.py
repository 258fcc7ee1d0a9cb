"""The result of an embedding."""
