"""These names have moved to `manifest`."""

from adapters._saving.manifest import COUNT, OrNull, Predicate, Schema, damaged  # noqa: F401
