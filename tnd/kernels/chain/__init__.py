"""Chains with one core per column, P(x) = T(x) / Z (Glasser et al., NeurIPS 2019, arXiv:1907.03741).

Rows are held as `codes` of shape (columns, rows): 0 is a missing cell and 1 … d are a column's categories.

`exact` and `draws` answer questions in NumPy, in double precision. `batches`, `walk` and `dense` serve
training; only the last two import JAX.
"""
