"""How far the batches of one source are padded, and whether each trains as parts."""

import functools
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from adapters._core.batch import Batch, count_rows
from adapters._core.compat import cached_property
from adapters._core.devices import on_cpu
from adapters._core.errors import listing
from adapters._core.paths import by_path
from adapters._core.trees import Shapes, nbytes
from adapters._data import padding
from adapters._data.arrays import RaggedSource
from adapters._data.padding import Lengths, Padded, Sizes
from adapters._data.source import Block, Source
from adapters._runtime.output_lengths import LengthAxis, length_axes
from adapters._runtime.padding_checks import Examples, PaddingChecks
from adapters._runtime.programs import TrainProgram
from adapters._sharding.placement import OneDevice
from adapters._step.trainable import only

if TYPE_CHECKING:
    from adapters._runtime.engine import Engine

_SHAPES, _MANY_BATCHES = 4, 256  # With so many batches, twice the shapes repay their compiling.
_SIMULATED_BATCHES = 64
_PART_ITEMS, _PART_ITEMS_ON_ACCELERATOR, _PART_SECONDS = 64, 1024, 0.005
_WORTH_PARTS = 0.9  # The most of a whole batch's time that its parts may take.


class Padder:
    """Gives each block of a source one of a few shapes. Making it needs no weights.

    Every choice follows from the data, the traced step and the `findings`, and none from a clock.
    """

    def __init__(self, engine: "Engine", kind: type, source: Source) -> None:
        own_source = weakref.proxy(source)  # That holds this, and a cycle would hold the weights.
        self._engine, self._kind, self._source = engine, kind, own_source
        self.findings = engine.findings(kind, source.sample)
        self._checks = PaddingChecks(engine, kind, self.findings)
        take = functools.partial(type(source).examples, own_source)
        self._examples = Examples(source.lengths(), take, source.origin)
        self._rows = count_rows(source.sample)
        self._groups = padding.groups_of(self._examples.lengths)
        self._chosen: dict[int, list[Sizes]] = {}
        self._is_whole = isinstance(source, RaggedSource)
        self._has_choice = self._is_whole and engine.processes.count == 1
        self._has_choice &= (source.steps or 0) > _SHAPES
        own = {path: int(lengths.max()) for path, lengths in self._examples.lengths.items()}
        everywhere = engine.processes.gather((own, len(self._groups)))
        if any(other.keys() != own.keys() for other, _ in everywhere):
            raise ValueError(
                "The first examples differ in length in some processes, and not in others. Give "
                "each process examples of different lengths, or pad them all to one."
            )
        self._longest = {path: max(other[path] for other, _ in everywhere) for path in own}
        has_several = any(groups > 1 for _, groups in everywhere)
        self._per_doubling = 4 if self._has_choice else 1 if has_several else 2
        engine.processes.on_all(lambda: self._checks.require_agreement(self._examples))
        if own:
            source.sample = self._first().resized(self._longest).batch

    def check(self) -> None:
        """Once the model is built: try the padding, and give the sample a shape that is used."""
        if self._longest:
            self._checks.check(self._examples, self._longest, self._rounded(self._longest))
            self._source.sample = self._sized(self._first(), self._rounded(self._longest))

    def sort(self) -> None:
        """Read the source by length, if that changes no result."""
        if isinstance(self._source, RaggedSource) and not self.findings.dependence:
            self._source.sort()

    def padded(self, block: Block, may_split: bool) -> Block:
        """The block in a shape to compile for, and with its parts if it is to run as such."""
        own = block.padded
        assert own is not None
        if not self._is_whole and not self._accepts(own, block):
            return block._replace(data=_stacked(own.without_weights().batch), padded=None)
        if not self.findings.is_weighted:
            own = own.without_weights()
        if may_split and (rows := self.part_rows[0]):
            order = np.argsort(-sum(own.lengths.values()), kind="stable")
            cuts = range(rows, len(order) - rows + 1, rows)  # The last also takes those left over.
            parts = (own.take(some) for some in np.split(order, cuts))
            sized = [self._sized(part, self._sizes(part.longest, rows)) for part in parts]
            return block._replace(data=_stacked(own.batch), padded=own, parts=sized)
        own = own.resized(self._sizes(own.longest, self._rows))
        return block._replace(data=_stacked(own.batch), padded=own)

    @cached_property
    def part_rows(self) -> tuple[int, str]:
        """The rows of a part, or 0 for whole batches, and why."""
        engine = self._engine
        if self._kind is not TrainProgram or self.findings.dependence or not self._longest:
            return 0, self.findings.dependence or ""
        if not isinstance(engine.placement, OneDevice) or engine.settings.eager:
            return 0, "it runs eagerly" if engine.settings.eager else "its rows lie on a mesh"
        choices = [self._rows, *(2**n for n in range(self._rows.bit_length() - 1))]
        items = {rows: self._mean_items(rows) for rows in choices}
        cost = self._cost_of_a_part()
        rows = min(choices, key=lambda rows: items[rows] + cost / rows)
        whole, split = items[self._rows], items[rows]
        if split + cost / rows > _WORTH_PARTS * (whole + cost / self._rows):
            return 0, f"parts would cost more than they save, each as much as {cost:,.0f} items"
        part = self._first().take(np.arange(rows))
        try:
            program = engine.parts_program(self._sized(part, self._sizes(self._longest, rows)))
        except ValueError as error:
            return 0, str(error)[:1].lower() + str(error)[1:].partition(".")[0]
        if self._has_choice:
            program.compile_for(engine.state, (self._sized(part, s) for s in self._choices(rows)))
        return rows, f"a padded example then has about {split:.0f} items, and not {whole:.0f}"

    def described(self) -> tuple[Batch, str]:
        """The first batch or its largest part, and what was chosen for it and why."""
        block = self.padded(Block(Batch(None), None, 1, {}, padded=self._first()), True)
        batches, (rows, why) = block.parts or [block.batch(0)], self.part_rows
        paths = [paths[0] for paths in self._groups]
        each = (" and ".join(str(by_path(one)[p].shape[1]) for p in paths) for one in batches)
        how = f"as {len(batches)} parts of {rows} or more rows" if rows else "whole"
        sizes = f"{listing(paths)} padded to {', '.join(each)}"
        return batches[0], f"the batch runs {how}, with {sizes}, since {why}"

    def length_axes(self, own: Padded) -> list[list[LengthAxis]]:
        """For each output of `predict`, the axes that follow the lengths of a batch like this."""
        engine, known = self._engine, self.findings.length_axes

        def predict(batch: Batch) -> Shapes:
            return jax.eval_shape(engine.steps.predict, engine.abstract_state(batch), batch)[0]

        if (key := str(own.groups)) not in known:
            known[key] = length_axes(predict, own)
        return known[key]

    def _mean_items(self, rows: int) -> float:
        """Those of a padded example, in batches or parts of so many rows."""
        maxima = self._maxima(rows)
        each = (dict(zip(maxima, one, strict=True)) for one in zip(*maxima.values(), strict=True))
        return float(np.mean([self._items(self._sizes(longest, rows)) for longest in each]))

    def _cost_of_a_part(self) -> float:
        """In items of a sequence: it reads all weights, adds to all gradients, and is a call."""
        program = self._engine.first_program(TrainProgram, self._source)
        items = self._rows * self._items(self._rounded(self._longest))
        params = self._engine.abstract_state(Batch(None)).params
        trained = only(params, self._engine.step_config.freeze.trainable(params))
        least = _PART_ITEMS if on_cpu() else _PART_ITEMS_ON_ACCELERATOR
        of_weights = least * (1 + nbytes(trained) / nbytes(params))
        return of_weights + _PART_SECONDS * items / program.traced.plan.seconds

    def _accepts(self, own: Padded, block: Block) -> bool:
        """Check a batch of a stream. One that came padded runs as it is, if more would show."""
        examples = Examples(own.lengths, own.take, block.origin_of(0))
        if own.came_padded and (self.findings.reads_padding or self._engine.processes.count > 1):
            return False
        try:
            self._checks.require_agreement(examples)
            if self._engine.processes.count == 1:
                self._checks.check(examples, own.longest, self._rounded(own.longest))
        except Exception:
            if not own.came_padded:
                raise
            self.findings.reads_padding = True
            return False
        return True

    def _first(self) -> Padded:
        return self._examples.take(np.arange(self._rows))

    def _sized(self, own: Padded, sizes: Sizes) -> Batch:
        return (own if self.findings.is_weighted else own.without_weights()).resized(sizes).batch

    def _items(self, lengths: Mapping[str, Any]) -> Any:
        return sum(lengths[paths[0]] for paths in self._groups)

    def _rounded(self, longest: Sizes) -> Sizes:
        """Rounded up, but not beyond what the module takes."""
        sizes = {path: padding.rounded_up(n, self._per_doubling) for path, n in longest.items()}
        limits = sizes | self.findings.limits
        return {path: max(min(sizes[path], limits[path]), n) for path, n in longest.items()}

    def _sizes(self, longest: Sizes, rows: int) -> Sizes:
        """What to pad to, in a batch or a part of so many rows."""
        if not self._has_choice:
            return self._rounded(longest)
        return next(one for one in self._choices(rows) if all(longest[p] <= one[p] for p in one))

    def _choices(self, rows: int) -> list[Sizes]:
        """Several lengths of one example are chosen together, or their shapes would multiply."""
        if rows not in self._chosen:
            top, maxima = self._rounded(self._longest), self._maxima(rows)
            needs = [np.append(maxima[path], self._longest[path]) for path, *_ in self._groups]
            most = _SHAPES * (1 + (self._source.steps >= _MANY_BATCHES))
            shapes = padding.best_shapes(np.transpose(needs), self._per_doubling, most)
            group = {path: number for number, paths in enumerate(self._groups) for path in paths}
            self._chosen[rows] = [{p: min(one[group[p]], top[p]) for p in top} for one in shapes]
        return self._chosen[rows]

    def _maxima(self, rows: int) -> Lengths:
        """The longest lengths in typical batches, or in parts of so many rows."""
        lengths = self._examples.lengths
        totals, shape = self._items(lengths), (_SIMULATED_BATCHES, self._rows // rows * rows)
        drawn = np.random.default_rng(0).integers(len(totals), size=shape)
        drawn = drawn if self._source.order is None else self._source.order[None]
        order = np.take_along_axis(drawn, np.argsort(-totals[drawn], 1), 1).ravel()
        starts = np.arange(0, len(order), rows)
        return {path: np.maximum.reduceat(own[order], starts) for path, own in lengths.items()}


def _stacked(batch: Batch) -> Batch:
    return jax.tree.map(lambda array: array[None], batch)
