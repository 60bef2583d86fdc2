"""Flax: linen and NNX."""
