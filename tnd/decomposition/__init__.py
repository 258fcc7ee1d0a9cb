"""Solvers for SVD, Tucker, tensor-train and CP. They see the data only through a `Source`."""
