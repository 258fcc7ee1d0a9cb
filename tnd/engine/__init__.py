"""Runs work over tensors and tables, on threads or on a cluster."""
