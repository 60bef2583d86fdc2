"""Weights from any source, matched to a model's by path and brought to its devices one by one."""

from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

import jax

from adapters._core.text import quoted
from adapters._core.trees import Array
from adapters._storage import fitting
from adapters._storage.matching import LoadReport, Match, Matcher
from adapters._storage.reading import Saved
from adapters._storage.renaming import Rename, Renaming
from adapters._storage.sources.aliases import Aliased
from adapters._storage.sources.opening import Weights, open_weights
from adapters._storage.sources.own_save import OwnSave
from adapters._storage.sources.reader import Reader
from adapters._storage.sources.stream import Stream

__all__ = ["LoadReport", "Rename", "Weights", "import_weights", "open_weights"]

Targets: TypeAlias = Mapping[str, jax.ShapeDtypeStruct]


def import_weights(
    source: Weights | Saved | Reader,
    targets: Targets,
    strict: bool = True,
    rename: Rename = None,
    *,
    tied: Collection[Sequence[str]] = (),
    optional: Collection[str] = (),
    averaged: bool = False,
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
        averaged: Whether a save's average of its params, if it has one, takes their place.
    """
    opened = open_weights(source)
    reader = OwnSave(opened, averaged) if isinstance(opened, Saved) else opened
    matcher = Matcher(reader.label, targets, tied, exact=isinstance(opened, Saved))
    renaming, loader = Renaming(rename, reader.shapes), _Loader(reader, targets)

    if renaming.takes_arrays:
        matches, arrays = loader.converted(renaming, matcher)
    else:
        renamed = ((old, renaming.name(old)) for old in reader.shapes)
        matches = [matcher.match(old, new) for old, new in renamed if new is not None]
    report = matcher.report(
        matches, optional, reader.aliases if isinstance(reader, Aliased) else {}
    )
    if strict:
        matcher.require_fit(report)
    if not renaming.takes_arrays:
        arrays = loader.as_stored(matches)
    shared = matcher.share(arrays)
    return {name: loader.fitted(name, *shared[name]) for name in targets if name in shared}, report


class _Loader:
    """Takes arrays from a reader to their targets' devices, with few on the host at a time."""

    def __init__(self, reader: Reader, targets: Targets) -> None:
        self._reader, self._targets = reader, targets

    def as_stored(self, matches: list[Match]) -> list[tuple[Match, Array]]:
        """Check that each entry with a target fits it, and only then read those entries."""
        wanted = {match.origin: (match.target, match) for match in matches if match.target}
        shardings = {}
        for origin, (name, match) in wanted.items():
            held, target = self._reader.shapes[origin], self._targets[name]
            fitting.check(self._label(match), held, name, target)
            shardings[origin] = target.sharding if fitting.casts_on_devices(held, target) else None
        stream = Stream(self._reader, shardings)
        ordered = (wanted[origin] for origin in stream.names)
        return [(match, self.fitted(name, match, stream.take())) for name, match in ordered]

    def converted(
        self, renaming: Renaming, matcher: Matcher
    ) -> tuple[list[Match], list[tuple[Match, Array]]]:
        """Pass each entry through `rename`. Return all matches, and the arrays with a target."""
        stream = Stream(self._reader, dict.fromkeys(self._reader.shapes))

        def convert(origin: str) -> list[tuple[Match, Array | None]]:
            stored = fitting.as_numbers(stream.take())
            # `rename` may keep any array that it did not just hand back, and change it later.
            parts = [
                (matcher.match(origin, new), array, array is not stored)
                for new, array in renaming.arrays(origin, stored)
            ]
            del stored  # If `rename` made a copy, ours would be the third.
            return [
                (m, self.fitted(m.target, m, array, lent=lent) if m.target else None)
                for m, array, lent in parts
            ]

        by_origin = {origin: convert(origin) for origin in stream.names}
        found = [part for origin in self._reader.shapes for part in by_origin[origin]]
        return [m for m, _ in found], [(m, array) for m, array in found if array is not None]

    def fitted(self, name: str, match: Match, array: Array, *, lent: bool = False) -> Array:
        """The array of an entry, as the target `name` needs it."""
        label, target = self._label(match), self._targets[name]
        fitting.check(label, array, name, target)
        return fitting.fitted(label, array, target, lent=lent)

    def _label(self, match: Match) -> str:
        return f"{quoted(match.origin)} in {self._reader.label}"
