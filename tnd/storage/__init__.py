"""Reading and writing xarray objects."""
