"""Tables of categories: CSV, Parquet, zarr and frames, each read as Arrow columns, one part at a time."""
