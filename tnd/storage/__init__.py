"""Reads and writes tensors, tables and models, on a file system or at a URL.

Places           locations, patterns, urls, url_store, url_files, scratch
Opening tensors  tensors and tensor_files choose among formats/, zarr_tensor and long_table; joined, labelled
Reading boxes    readable is the interface; chunks/, zarr_array, file_arrays, sorted_cells, chunk_sizes
CF attributes    packing applies cf_encoding and valid_range
Tables           tables/
Writing          destination, replacement, claims, presence, unfinished; netcdf_output, csv_folder
tnd's own data   saved and encoding (see storage/README.md); runs
"""
