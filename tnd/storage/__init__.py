"""Reads and writes tensors, tables and models, on a file system or at a URL."""
