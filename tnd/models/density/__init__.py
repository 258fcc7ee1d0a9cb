"""The result of a density fit."""
