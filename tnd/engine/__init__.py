"""Passes over the data, their plans and the memory budget."""
