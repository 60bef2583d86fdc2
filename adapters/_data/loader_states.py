"""The `state_dict` of a loader, as JSON, with a checksum of the batch that followed it."""

import base64
import functools
import json
import random
import sys
import time
import zlib
from collections.abc import Callable
from typing import Any, TypedDict

import numpy as np

from adapters._data import hugging_face
from adapters._data.source import Position

_SAMPLED_VALUES = 2**14
_SMALL_STATE = 2**16
_PATIENCE = 20  # Reading a larger state gets at most one part in so many of the time.


class Snapshot(TypedDict):
    """A loader's state before one batch, and that batch's checksum. The keys are saved."""

    passes: int
    offset: int
    state: str
    checksum: int


class LoaderState:
    """Reads and loads the state of a loader. Make it just before the loader's first pass."""

    def __init__(self, loader: Any) -> None:
        self.loader, self._due = loader, 0.0
        # torchdata's state leaves out a number that each pass draws from a user's generator.
        generator = getattr(loader, "generator", None)
        self._generator = generator if hasattr(generator, "set_state") else None
        self._first_attributes = dict(_attributes(loader))
        self._restore_first_randomness = self.randomness()

    @classmethod
    def of(cls, loader: Any) -> "LoaderState | None":
        is_stateful = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
        parts = loader, getattr(loader, "dataset", None)
        is_whole = is_stateful and not any(map(hugging_face.drops_examples, parts))
        return cls(loader) if is_whole else None

    def read(self, iterator: Any) -> str | None:
        """The state, unless it is too soon, or it holds objects that only pickle could save."""
        if (began := time.monotonic()) < self._due:
            return None
        # A torchdata loader answers for its newest iterator, which may be that of a validation.
        owner = iterator if hasattr(iterator, "state_dict") else self.loader
        try:
            state = [owner.state_dict(), self._generator and self._generator.get_state()]
            text = json.dumps(_encoded(state))
        except Exception:  # A loader need not have a state at all times. Then it is replayed.
            return None
        if len(text) > _SMALL_STATE:
            self._due = began + _PATIENCE * (time.monotonic() - began)
        return text

    def load(self, text: str, begin: Callable[[], None]) -> None:
        """Load a state, and `begin` the pass that it is for."""
        state, of_generator = _decoded(json.loads(text))
        self.loader.load_state_dict(state)
        begin()
        if self._generator is not None:
            self._generator.set_state(of_generator)

    def rewind(self, first: str, begin: Callable[[], None]) -> None:
        """Go back to the `first` state, and to what such a state may leave out."""
        _attributes(self.loader).update(self._first_attributes)
        self._restore_first_randomness()
        self.load(first, begin)

    def randomness(self) -> Callable[[], None]:
        """A function that puts the global random generators, and the loader's, back as they are."""
        owners = self.loader, *(getattr(self.loader, name, None) for name in ("dataset", "sampler"))
        held = [value for owner in owners for value in _attributes(owner).values()]
        torch = sys.modules.get("torch")
        kinds = np.random.RandomState, torch.Generator if torch else ()
        steps = []
        for one in (random, np.random, *([torch.default_generator] if torch else ()), *held):
            if one is random or type(one) is random.Random:
                steps.append(functools.partial(one.setstate, one.getstate()))
            elif one is np.random or isinstance(one, kinds):
                steps.append(functools.partial(one.set_state, one.get_state()))
            elif isinstance(one, np.random.Generator):
                bits = one.bit_generator
                steps.append(functools.partial(setattr, bits, "state", bits.state))

        def restore() -> None:
            for step in steps:
                step()

        return restore


def _attributes(owner: Any) -> dict[str, Any]:
    return getattr(owner, "__dict__", {})


def checksum(leaves: list[Any]) -> int:
    samples = (np.asarray(a).flat[:: 1 + a.size // _SAMPLED_VALUES].tobytes() for a in leaves)
    return zlib.crc32(b"".join(samples))


def to_save(position: Position) -> Position:
    """A position with only one of its `snapshots`: that of the last batch which has been used."""
    saved, here = dict(position), (position.get("passes"), position.get("offset"))
    earlier = [one for one in saved.pop("snapshots", ()) if (one["passes"], one["offset"]) < here]
    return saved | {"loader": earlier[-1]} if earlier else saved


def _encoded(node: Any) -> Any:
    if node is None or type(node) in (bool, int, float, str):
        return node
    if type(node) is list:
        return [*map(_encoded, node)]
    if type(node) is tuple:
        return {"tuple": [*map(_encoded, node)]}
    if isinstance(node, dict):
        return {"dict": [[_encoded(key), _encoded(value)] for key, value in node.items()]}
    if type(node) is bytes:
        return {"bytes": base64.b64encode(node).decode()}
    kind = "scalar" if isinstance(node, np.generic) else type(node).__name__
    if kind in ("scalar", "ndarray", "Tensor") and (array := np.asarray(node)).dtype.kind in "biuf":
        return {kind: [array.dtype.str, list(array.shape), _encoded(array.tobytes())]}
    raise TypeError(f"JSON cannot hold a {kind}.")


def _decoded(node: Any) -> Any:
    if not isinstance(node, dict):
        return [*map(_decoded, node)] if isinstance(node, list) else node
    [(kind, value)] = node.items()
    if kind == "bytes":
        return base64.b64decode(value)
    parts = _decoded(value)
    if kind in ("tuple", "dict"):
        return tuple(parts) if kind == "tuple" else dict(parts)
    array = np.frombuffer(parts[2], parts[0]).reshape(parts[1]).copy()
    if kind == "Tensor":
        return sys.modules["torch"].from_numpy(array)
    return array[()] if kind == "scalar" else array
