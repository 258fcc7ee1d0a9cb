"""Reads boxes of chunked arrays straight into place, for zarr and HDF5 alike."""
