"""One self-contained HTML page for a result or a pipeline run."""
