"""The training loop that density models and embeddings share."""
