"""What `load_weights` can read: one reader for each kind of source."""
