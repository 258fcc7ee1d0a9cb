"""Connecting to dask."""
