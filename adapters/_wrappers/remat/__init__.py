"""Recomputing activations in the backward pass instead of keeping them."""
