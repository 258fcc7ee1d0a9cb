"""Opens the tensor in one file, a module for each format."""
