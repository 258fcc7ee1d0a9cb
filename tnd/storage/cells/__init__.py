"""Long tables and other lists of observed cells."""
