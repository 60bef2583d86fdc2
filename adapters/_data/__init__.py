"""From what the user passes to blocks of batches that a compiled loop can run."""
