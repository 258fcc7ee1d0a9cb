"""Fits a tensor with missing cells, with any solver."""
