"""`load_weights`: weights from any tool, into a model."""
