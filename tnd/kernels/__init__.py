"""Array maths on one block: no dask, no xarray."""
