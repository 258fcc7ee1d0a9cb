"""The results of SVD, Tucker, tensor-train and CP."""
