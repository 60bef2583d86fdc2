"""Weights in several files, with an index that says which file holds each."""

import os
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

from adapters._core.errors import listing
from adapters._core.text import quoted
from adapters._core.trees import Array
from adapters._storage import forms
from adapters._storage.sources.aliases import aliases_in
from adapters._storage.sources.reader import Reader

_FETCH = "huggingface_hub.snapshot_download(repo_id)"


class ShardIndex:
    """Hugging Face's `*.index.json`, with all its shards open and checked against it.

    `path` must not be resolved: in Hugging Face's cache, each file is a link into another folder.
    """

    def __init__(self, path: Path, open_shard: Callable[[Path], Reader]) -> None:
        self.label = f"'{path}'"
        places, self.metadata = _read_index(path)
        names = list(dict.fromkeys(places.values()))
        _require_shards(path, names)
        shards = {name: open_shard(path.parent / name) for name in names}
        self._shards = {n: shards[at] for n, at in places.items() if n in shards[at].shapes}
        self.shapes = {name: shard.shapes[name] for name, shard in self._shards.items()}
        for opened in shards.values():
            self.metadata |= getattr(opened, "metadata", {})
        aliases = aliases_in(self.metadata, self.shapes)
        for name, shard in places.items():
            if name not in self.shapes and name not in aliases:
                raise ValueError(
                    f"'{path}' says that {quoted(name)} is in {quoted(shard)}, which lacks it. "
                    f"Fetch the index and its shards from one revision, as {_FETCH} does."
                )

    def read(self, name: str) -> Array:
        return self._shards[name].read(name)


def _read_index(path: Path) -> tuple[dict[str, str], dict[str, Any]]:
    """The shard of each array, and the metadata."""
    with forms.blamed_on(path):
        index = forms.read(path, "it")
        if not isinstance(index, dict) or "weight_map" not in index:
            raise ValueError(
                f"'{path}' is JSON without a 'weight_map', so it is no index of weights. "
                "Pass the weights' own file, such as 'model.safetensors'."
            )
        forms.check(index["weight_map"], {"*": str}, "its weight_map")
        forms.check(index, {"metadata?": forms.OrNull(dict)}, "it")
    return index["weight_map"], index.get("metadata") or {}


def _require_shards(index: Path, names: list[str]) -> None:
    if outside := [n for n in names if PurePath(n).anchor or ".." in PurePath(n).parts]:
        raise ValueError(
            f"'{index}' names shards outside its folder, which are never read: "
            f"{listing(outside)}. Put them beside it, and give their bare names in its weight_map."
        )
    if missing := [name for name in names if not os.path.isfile(index.parent / name)]:
        raise FileNotFoundError(
            f"'{index}' needs shards that are not in its folder: {listing(missing)}. "
            f"Put them beside it, or fetch the whole model with {_FETCH}."
        )
