"""The names that safetensors drops for a shared weight, and notes in its metadata."""

from collections.abc import Mapping
from typing import Any

from adapters._core.trees import Array
from adapters._storage.sources.reader import Reader


def aliases_in(metadata: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, str]:
    """The stored name for each alias. Other metadata does not have an array's name as its value."""
    return {
        alias: name
        for alias, name in metadata.items()
        if isinstance(name, str) and name in stored and alias not in stored and alias != "format"
    }


class Aliased:
    """A reader's entries, and one more for each alias in `metadata`."""

    def __init__(self, reader: Reader, metadata: Mapping[str, Any]) -> None:
        self._reader, self.label, stored = reader, reader.label, reader.shapes
        self.aliases = aliases_in(metadata, stored)
        self.shapes = {**stored, **{alias: stored[name] for alias, name in self.aliases.items()}}

    def read(self, name: str) -> Array:
        return self._reader.read(self.aliases.get(name, name))
