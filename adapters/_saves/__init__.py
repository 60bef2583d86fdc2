"""A model to and from `_storage`."""
