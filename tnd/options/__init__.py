"""Each option, declared once for Python, the command line and pipelines."""
