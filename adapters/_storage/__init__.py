"""Named arrays on disk: saved models, checkpoints and foreign weights."""
