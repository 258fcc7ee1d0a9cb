"""The public functions, and the list of operations behind the command line and pipelines."""
