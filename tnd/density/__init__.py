"""Fitting density models: to tables by gradients or Baum-Welch, and to tensors by L-BFGS."""
