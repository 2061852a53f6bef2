"""Texts become requests for a model that pools, and its vectors become embeddings, scores and probabilities."""
