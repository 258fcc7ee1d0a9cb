"""Factorize labelled tensors that are too large for memory."""
