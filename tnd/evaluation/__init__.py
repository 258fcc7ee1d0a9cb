"""Measures of fitted models, and synthetic data to try them on."""
