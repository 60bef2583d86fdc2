"""Weights in several files, with an index that says which file holds each."""

import os
from collections.abc import Callable
from pathlib import Path, PurePath

from adapters._core.errors import listing
from adapters._core.text import quoted
from adapters._core.trees import Array
from adapters._storage import forms
from adapters._storage.sources.reader import Reader

_FETCH = "huggingface_hub.snapshot_download(repo_id)"


class ShardIndex:
    """Hugging Face's `*.index.json`, with all its shards open and checked against it.

    `path` must not be resolved: in Hugging Face's cache, each file is a link into another folder.
    """

    def __init__(self, path: Path, open_shard: Callable[[Path], Reader]) -> None:
        self.label = f"'{path}'"
        places = _weight_map(path)
        names = list(dict.fromkeys(places.values()))
        _require_shards(path, names)
        shards = {name: open_shard(path.parent / name) for name in names}
        held = {name: shard.shapes for name, shard in shards.items()}
        for name, shard in places.items():
            if name not in held[shard]:
                raise ValueError(
                    f"'{path}' says that {quoted(name)} is in {quoted(shard)}, which lacks it. "
                    f"Fetch the index and its shards from one revision, as {_FETCH} does."
                )
        self.shapes = {name: held[shard][name] for name, shard in places.items()}
        self._shards = {name: shards[shard] for name, shard in places.items()}

    def read(self, name: str) -> Array:
        return self._shards[name].read(name)


def _weight_map(path: Path) -> dict[str, str]:
    with forms.blamed_on(path):
        index = forms.parse(path.read_bytes(), "it")
        if not isinstance(index, dict) or "weight_map" not in index:
            raise ValueError(
                f"'{path}' is JSON without a 'weight_map', so it is no index of weights. "
                "Pass the weights' own file, such as 'model.safetensors'."
            )
        forms.check(index["weight_map"], {"*": str}, "its weight_map")
    return index["weight_map"]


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
