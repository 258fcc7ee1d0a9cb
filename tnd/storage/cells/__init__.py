"""Tables that hold a tensor's cells: long tables, matrices, and other lists of observed cells."""
