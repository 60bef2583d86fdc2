"""Weights from any source, matched to a model's by path and brought to its devices one by one."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

import jax

from adapters._core.text import quoted
from adapters._core.trees import Array
from adapters._storage import fitting
from adapters._storage.matching import LoadReport, Match, Matcher
from adapters._storage.reading import Saved
from adapters._storage.renaming import Rename, Renaming
from adapters._storage.sources.opening import Weights, open_weights
from adapters._storage.sources.own_save import OwnSave
from adapters._storage.sources.reader import Described, Reader, SplitReader

__all__ = ["LoadReport", "Rename", "Weights", "import_weights", "open_weights"]

Targets: TypeAlias = Mapping[str, jax.ShapeDtypeStruct]

_LARGE = 2**22


def import_weights(
    source: Weights | Saved | Reader,
    targets: Targets,
    strict: bool = True,
    rename: Rename = None,
    *,
    tied: Collection[Sequence[str]] = (),
    optional: Collection[str] = (),
) -> tuple[dict[str, Array], LoadReport]:
    """Return the source's arrays with the names, dtypes and shardings of `targets`, and a report.

    An array is read only once all are known to fit, unless `rename` asks to see them.

    Args:
        source: As for `Model.load_weights`, or what `open_weights` made of it.
        targets: Shapes named "params/<path>", "states/<path>" or "ema_params/<path>".
        strict: As for `Model.load_weights`.
        rename: As for `Model.load_weights`.
        tied: Groups of paths, without a prefix, that are one weight. Any one name of a group
            fills all its targets, and a name that is no target's is an alias.
        optional: Targets that do not count as missing.
    """
    opened = open_weights(source)
    reader = OwnSave(opened) if isinstance(opened, Saved) else opened
    matcher = Matcher(reader.label, targets, tied, exact=isinstance(opened, Saved))
    renaming, loader = Renaming(rename, reader.shapes), _Loader(reader, targets)

    if renaming.takes_arrays:
        matches, arrays = loader.converted(renaming, matcher)
    else:
        renamed = ((old, renaming.name(old)) for old in reader.shapes)
        matches = [matcher.match(old, new) for old, new in renamed if new is not None]
    report = matcher.report(matches, optional)
    if strict:
        matcher.require_fit(report)
    if not renaming.takes_arrays:
        arrays = loader.as_stored(matches)
    shared = matcher.share(arrays)
    return {name: loader.fitted(name, *shared[name]) for name in targets if name in shared}, report


class _Loader:
    """Takes arrays from a reader to their targets' devices, with one on the host at a time."""

    def __init__(self, reader: Reader, targets: Targets) -> None:
        self._reader, self._targets = reader, targets

    def as_stored(self, matches: list[Match]) -> list[tuple[Match, Array]]:
        """The entries that have a target, once all are seen to fit."""
        wanted = {match.origin: (match.target, match) for match in matches if match.target}
        for name, match in wanted.values():
            self._check(name, match, self._reader.shapes[match.origin])
        ordered = [
            wanted[origin] for origin in _large_first(self._reader.shapes) if origin in wanted
        ]
        return [(m, self.fitted(name, m, self._read(m.origin, name))) for name, m in ordered]

    def converted(
        self, renaming: Renaming, matcher: Matcher
    ) -> tuple[list[Match], list[tuple[Match, Array]]]:
        """All that `rename` makes of the entries, and the arrays of those that have a target."""
        entries = {
            o: self._convert(o, renaming, matcher) for o in _large_first(self._reader.shapes)
        }
        parts = [part for origin in self._reader.shapes for part in entries[origin]]
        return [match for match, _ in parts], [
            (m, array) for m, array in parts if array is not None
        ]

    def fitted(self, name: str, match: Match, array: Array, *, lent: bool = False) -> Array:
        self._check(name, match, array)
        return fitting.fitted(self._label(match), array, self._targets[name], lent=lent)

    def _convert(
        self, origin: str, renaming: Renaming, matcher: Matcher
    ) -> list[tuple[Match, Array | None]]:
        stored = fitting.as_numbers(self._reader.read(origin))
        # `rename` may keep any array that it did not just hand back, and change it later.
        parts = [
            (matcher.match(origin, new), array, array is not stored)
            for new, array in renaming.arrays(origin, stored)
        ]
        del stored  # If `rename` made a copy, ours would be the third.
        return [
            (match, self.fitted(match.target, match, array, lent=lent) if match.target else None)
            for match, array, lent in parts
        ]

    def _read(self, origin: str, name: str) -> Array:
        reader, target = self._reader, self._targets[name]
        sharding = getattr(target, "sharding", None)
        is_direct = fitting.casts_on_devices(reader.shapes[origin], target)
        if sharding and is_direct and isinstance(reader, SplitReader):
            return reader.read_onto(origin, sharding)
        return reader.read(origin)

    def _check(self, name: str, match: Match, held: Described) -> None:
        fitting.check(self._label(match), held, name, self._targets[name])

    def _label(self, match: Match) -> str:
        return f"{quoted(match.origin)} in {self._reader.label}"


def _large_first(shapes: Mapping[str, Described]) -> list[str]:
    """The names in the order to read them.

    An array that is being converted takes its room twice, so those that are a large share of the
    whole go while little else is held. The rest keep their order, on which a `rename` may count.
    """
    sizes = {name: math.prod(held.shape) * held.dtype.itemsize for name, held in shapes.items()}
    least = max(_LARGE, sum(sizes.values()) // 10)
    return sorted(sizes, key=lambda name: -max(sizes[name], least))
