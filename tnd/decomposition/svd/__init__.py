"""Truncated SVD of an unfolding, on which the other decompositions build."""

from tnd.decomposition.svd.problem import METHOD as METHOD
