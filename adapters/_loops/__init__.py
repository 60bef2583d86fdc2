"""When things happen: passes over data, validation, checkpoints and callbacks."""
