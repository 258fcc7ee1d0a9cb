"""Pipelines: files that chain operations."""
