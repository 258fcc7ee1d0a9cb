"""Runs passes over the blocks of a tensor, within the memory budget."""
