"""What a pass keeps of the calls that it makes: totals, or outputs."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.errors import listing
from adapters._core.paths import by_path
from adapters._core.trees import Array, Preds, PyTree, Shapes, is_inexact
from adapters._data.padding import Lengths
from adapters._data.source import Block, Position, Source
from adapters._runtime.engine import Engine
from adapters._runtime.nonfinite import not_finite
from adapters._runtime.output_axes import Axes
from adapters._runtime.output_lengths import LengthAxis
from adapters._runtime.programs import (
    PredictProgram,
    StackedOutputs,
    TestProgram,
    TrainProgram,
    Undo,
    seeded,
)
from adapters._runtime.state_store import Changes
from adapters._runtime.traced_step import Carry
from adapters._scoring.sums import Observed
from adapters._sharding.placement import Placement
from adapters._step.report import FAULTS, Accumulator
from adapters.callbacks._base import Logs


class Part(NamedTuple):
    """The outputs of some batches of one shape, stacked, and the `axes` of each output.

    Of a batch's `rows`, those in `own` came from this process, if there are several. If its
    examples were padded, it has their `lengths`, and the `length_axes` of each output.
    """

    outputs: Preds
    axes: list[Axes]
    rows: int
    own: slice | None = None
    lengths: Lengths | None = None
    length_axes: Sequence[list[LengthAxis]] = ()


def join_batches(
    parts: list[Part], order: np.ndarray | None = None, is_lone: bool = False
) -> Preds:
    """Each output along its batch axis; without one, once if shared, else once for each batch.

    One that follows the examples' lengths is a list. `order` has the number of each row's example.
    If the one batch `is_lone`, an output that has no single batch axis stays as it is.
    """
    names = enumerate(by_path(parts[0].outputs, "output"))
    places = None if order is None else np.argsort(order)

    def one(*arrays: np.ndarray) -> Any:
        number, name = next(names)
        along = parts[0].axes[number].along
        if is_lone and len(along) != 1:
            return np.array(arrays[0][0])
        if along and any(part.length_axes and part.length_axes[number] for part in parts):
            each = (_examples(number, name, *pair) for pair in zip(arrays, parts, strict=True))
            examples = list(itertools.chain(*each))
            return examples if places is None else [examples[place] for place in places]
        whole = _output(number, name, arrays, parts)
        return whole if places is None or not along else whole.take(places, along[0])

    return jax.tree.map(one, *(part.outputs for part in parts))


def _examples(number: int, name: str, array: np.ndarray, part: Part) -> Iterator[np.ndarray]:
    """Each row of an output, without its padding."""
    whole, [axis] = _output(number, name, (array,), [part]), part.axes[number].along
    cuts = part.length_axes[number] if part.length_axes else []
    sizes = {one.axis: one.sizes(part.lengths or {}) for one in cuts if whole.shape[axis]}
    for row in range(whole.shape[axis]):
        index: Any = [
            slice(sizes[a][row]) if a in sizes else slice(None) for a in range(whole.ndim)
        ]
        yield whole[(*index[:axis], row, *index[axis + 1 :])].copy()


def require_one_axis(shapes: Shapes, axes: list[Axes]) -> None:
    """Raise for an output that relates rows to each other, which no joining of batches can give."""
    for number, own in enumerate(axes):
        if len(own.along) > 1:
            name, leaf = list(by_path(shapes, "output").items())[number]
            raise ValueError(
                f"The module's {name} has shape {leaf.shape}, in which several axes follow the "
                "batch, so its batches cannot be joined. Predict all rows at once, in one process, "
                "with predict(x, batch_size=len(x)), or call predict_on_batch on each batch."
            )


def _output(
    number: int, name: str, arrays: tuple[np.ndarray, ...], parts: list[Part]
) -> np.ndarray:
    each = [part.axes[number] for part in parts]
    shapes = [axes.unsqueezed or x.shape[1:] for axes, x in zip(each, arrays, strict=True)]
    first, axis = each[0], each[0].along[0] if each[0].along else 0
    if not any(axes.along for axes in each) and len(set(shapes)) == 1:
        is_shared = first.is_shared and all(_all_equal(x, arrays[0][0]) for x in arrays)
        return np.array(arrays[0][0]) if is_shared else np.concatenate(arrays)
    has_rows = (first.along or first.may_join) and len({axes.along for axes in each}) == 1
    forms = sorted({s[:axis] + s[axis + 1 :] if has_rows else s for s in shapes})
    if len(forms) > 1 or not has_rows:
        raise ValueError(
            f"The module's {name} has {'rows of ' * bool(has_rows)}shape {forms[0]} in one batch "
            f"and {forms[-1]} in another, so they cannot be joined. "
            "Pad the batches to one shape, or call predict_on_batch on each."
        )
    copies = first.copies if len({axes.copies for axes in each}) == 1 else 1
    before, after, pieces = shapes[0][:axis], shapes[0][axis + 1 :], []
    for array, shape, axes, part in zip(arrays, shapes, each, parts, strict=True):
        length = shape[axis] // axes.copies
        piece = array.reshape(len(array), *before, axes.copies, length, *after)
        piece = piece[(*[slice(None)] * (axis + 2), _own(name, part, length))]
        rows = len(piece) * axes.copies * piece.shape[axis + 2] // copies
        place = axis + (copies > 1)  # Within each copy of the rows, batch follows batch.
        piece = np.moveaxis(piece, 0, place) if place else piece
        pieces.append(piece.reshape(*before, copies, rows, *after))
    whole = np.concatenate(pieces, axis + 1)
    return whole.reshape(*before, copies * whole.shape[axis + 1], *after)


def _own(name: str, part: Part, length: int) -> slice:
    """This process's share of an axis of this length."""
    if part.own is None:
        return slice(None)
    ends = part.own.start * length, part.own.stop * length
    if any(end % part.rows for end in ends):
        raise ValueError(
            f"The module's {name} has {length} entries for the {part.rows} rows of all processes, "
            "so no process can tell which are its own. Return the same number for each row."
        )
    return slice(*(end // part.rows for end in ends))


def _all_equal(stacked: np.ndarray, first: np.ndarray) -> bool:
    """But for rounding. What reads no input may still read a batch's shape, as `len(x)` does."""
    if (is_equal := bool((stacked == first).all())) or not is_inexact(stacked):
        return is_equal
    tolerance, wide = float(jnp.finfo(stacked.dtype).eps) ** 0.5, first.astype(complex)
    size = np.abs(wide).max(where=np.isfinite(wide), initial=0)
    return np.allclose(stacked.astype(complex), wide, 0, tolerance * size, equal_nan=True)


@dataclasses.dataclass
class Timing:
    """How long some examples took, and for how much of that the device waited for them.

    Calls that compile are kept apart, and count only where there are no others.
    """

    examples: float = 0
    seconds: float = 0
    waited: float = 0
    compiling: tuple[float, float, float] = (0, 0, 0)

    def add(self, examples: float, seconds: float, waited: float, compiles: bool) -> None:
        if compiles:
            self.compiling = tuple(np.add(self.compiling, (examples, seconds, waited)).tolist())
        else:
            self.examples += examples
            self.seconds += seconds
            self.waited += waited

    def observed(self) -> Observed:
        examples, seconds, waited = (0, 0, 0) if self.examples else self.compiling
        return Observed(self.examples + examples, self.seconds + seconds, self.waited + waited)


@dataclasses.dataclass
class Window:
    """The sums of a run's batches after number `since`, for a log every so many batches."""

    every: int
    since: int = 0
    accumulator: Accumulator | None = None
    sums: PyTree = None
    timing: Timing = dataclasses.field(default_factory=Timing)

    def close(self, batches: int) -> Logs:
        """Return the logs up to this batch of the run, and start again from there."""
        steps, observed = batches - self.since, self.timing.observed()
        logs = self.accumulator.read(self.sums, steps, observed) if self.accumulator else {}
        self.since, self.accumulator, self.sums, self.timing = batches, None, None, Timing()
        return logs

    def saved(self) -> dict[str, Any]:
        """What a checkpoint holds. The keys are the saved format."""
        keys = self.accumulator.keys if self.accumulator else []
        sums = [np.array(leaf) for leaf in jax.tree.leaves(self.sums)]
        return {"every": self.every, "since": self.since, "keys": keys, "totals": sums}

    def resume(
        self,
        saved: list[dict[str, Any]],
        batches: int,
        accumulator: Accumulator,
        placement: Placement,
    ) -> None:
        """Go on from a saved window like this one. Failing that, open at the run's `batches`."""
        self.since = batches
        for one in saved:
            if one["every"] == self.every and accumulator.fits(one["keys"], one["totals"]):
                sums = placement.replicate(one["totals"])
                self.since, self.accumulator = min(one["since"], batches), accumulator
                self.sums = jax.tree.unflatten(jax.tree.structure(accumulator.empty), sums)


class Totals:
    """The metrics of a pass of the `kind` "train" or "test", after `done` batches.

    Attributes:
        windows: It adds each batch to these too, and they outlast a pass.
        position: Where the data stands after those batches.
        overall: The timing of all its passes.
    """

    def __init__(self, engine: Engine, kind: str, windows: Sequence[Window] = ()) -> None:
        self._engine, self.kind, self.windows = engine, kind, windows
        self.program_type: type[Any] = TrainProgram if kind == "train" else TestProgram
        self.position: Position = {}
        self._in_flight = collections.deque[tuple[Carry, Block, int, Undo | None]]()
        self._is_whole, self.overall = True, Timing()
        self.reset()

    def reset(self) -> None:
        """Start on another pass."""
        self._first: TrainProgram | TestProgram | None = None
        self._carry = Carry(None)
        self.done = self._unmeasured = 0
        self._timing, self._gathered = Timing(), list[PyTree]()

    @property
    def timings(self) -> list[Timing]:
        return [self.overall, self._timing, *(window.timing for window in self.windows)]

    def run(self, program: Any, block: Block, part: range) -> None:
        """Start the calls for a part of a block."""
        if self._first is None:
            self._first, self._carry = program, program.start
        for accumulator in (
            self._first.accumulator,
            *(window.accumulator for window in self.windows),
        ):
            _require_same_logs(accumulator, program.accumulator)
        state, carry = self._engine.state, self._carry
        if self.windows:
            recent = (w.sums if w.accumulator else program.start.totals for w in self.windows)
            carry = carry._replace(recent=tuple(recent))
        updates, is_training = state.updates, isinstance(program, TrainProgram)
        undo = program.undoing(state, carry, block, part, self.done) if is_training else None
        try:
            # A NaN is the guard's to find. JAX would only point at the whole loop.
            with jax.debug_nans(False) if is_training else contextlib.nullcontext():
                self._keep(program.run(state, carry, block, part, self.done), program.accumulator)
            kept = block._replace(sent=None) if block.parts else block  # That is a whole gradient.
            self._in_flight.append((self._carry, kept, self.done - part.start, undo))
            self.done, self.position = self.done + len(part), block.position_after(part.stop)
        except BaseException:
            self._is_whole = state.updates == updates
            raise

    def is_resumable(self) -> bool:
        """After an error, whether a run could go on from these totals and the state."""
        return self._is_whole and self._engine.state.params_are_finite()

    def _keep(self, carry: Carry, accumulator: Accumulator) -> None:
        self._carry = carry
        for window, sums in zip(self.windows, carry.recent, strict=True):
            window.accumulator, window.sums = accumulator, sums

    def settle(self, keep: int = 0) -> None:
        """Wait for all calls but the latest `keep`, and raise if a step was not finite."""
        while len(self._in_flight) > keep:
            carry, block, block_start, undo = self._in_flight.popleft()
            if carry.failed is None:
                carry.totals[0].block_until_ready()
                self._gathered += [call.on_host() for call in carry.gathered]
            elif (code := int(np.asarray(carry.failed))) >= 0:
                if undo and self._first and FAULTS[code % len(FAULTS)] in ("gradient", "state"):
                    with jax.debug_nans(False):
                        self._keep(undo(), self._first.accumulator)
                    code = self._carry.failed
                number, fault = divmod(code, len(FAULTS))
                self._in_flight.clear()
                self.done, self.position = number, block.position_after(number - block_start)
                # Members that met the same bad rows earlier would stay lost in a resumed run.
                self._is_whole = not self._engine.has_lost_members()
                raise not_finite(self._engine, block, number - block_start, number, FAULTS[fault])

    def logs(self, **more: Any) -> Logs:
        """The metrics so far. `more` are fields of `Observed`."""
        self.settle()
        steps, observed = self.done - self._unmeasured, self._timing.observed()._replace(**more)
        first = self._first
        return first.accumulator.read(self._carry.totals, steps, observed) if first else {}

    batch_logs = logs

    def last_logs(self) -> Logs:
        """At the end of a pass: with the metrics that need all of it."""
        self.settle()
        return self.logs(gathered=self._gathered, fill=self._engine.fills.of)

    @property
    def changed(self) -> Changes:
        return self._carry.changed or {}

    def saved(self) -> tuple[list[str], list[Array]]:
        """The log keys and the sums, as a checkpoint holds them."""
        self.settle()
        sums: list[Array] = [np.array(leaf) for leaf in jax.tree.leaves(self._carry.totals)]
        return self._first.accumulator.keys if self._first else [], sums

    def resume(self, program: TrainProgram, done: int, keys: list[str], sums: list[Any]) -> None:
        """Go on from a checkpoint's totals. Other metrics cover only the batches from here on."""
        accumulator, self.done = program.accumulator, done
        if accumulator.fits(keys, sums):
            structure, sums = (
                jax.tree.structure(accumulator.empty),
                self._engine.placement.replicate(sums),
            )
            self._first = program
            self._carry = program.start._replace(totals=jax.tree.unflatten(structure, sums))
        else:
            self._unmeasured = done


def _require_same_logs(first: Accumulator | None, other: Accumulator) -> None:
    if first is not None and first is not other and first.layout != other.layout:
        raise ValueError(
            f"One batch gives the logs {listing(first.keys)}, and another "
            f"{listing(other.keys)} or sums of other shapes. Every batch needs the same parts, "
            "no metric's sums may depend on the batch's shape, and the losses and metrics may "
            "change only after an epoch that ends with a log."
        )


class Predictions:
    """The predictions of a pass, with the methods of `Totals`. A `seed` gives it other noise.

    With a source that is read in another `order`, they are put back in the user's. Unless it
    `joins` them, `take_batches` hands them over one batch at a time.
    """

    kind, program_type = "predict", PredictProgram
    timings: Sequence[Timing] = ()

    def __init__(
        self, engine: Engine, source: Source, seed: int | None = None, joins: bool = True
    ) -> None:
        self._joins = joins
        self._engine, self._source, self._seed, self.done = engine, source, seed, 0
        self.changed: Changes = {}
        self._in_flight: collections.deque[tuple[list[StackedOutputs], Part]] = collections.deque()
        self._parts: list[Part] = []
        self._axes: dict[Hashable, list[Axes]] = {}

    def run(self, program: Any, block: Block, part: range) -> None:
        state = self._engine.state
        if not self.done:
            self.changed = seeded(state, self._seed)
        if program.row_shapes not in self._axes:
            self._axes[program.row_shapes] = program.axes(state, lambda: block.batch(0))
        axes = self._axes[program.row_shapes]
        if (self._joins and self.done + len(part) > 1) or block.own_rows:
            require_one_axis(program.traced.shapes[1], axes)
        self.changed, outputs = program.run(state, self.changed, block, part, self.done)
        known = Part(None, axes, block.rows, block.own_rows)
        if own := block.padded:
            known = known._replace(
                lengths=own.lengths, length_axes=self._source.padder.length_axes(own)
            )
        self._in_flight.append((outputs, known))
        self.done += len(part)

    def settle(self, keep: int = 0) -> None:
        while len(self._in_flight) > keep:
            outputs, part = self._in_flight.popleft()
            self._parts += [part._replace(outputs=stacked.on_host()) for stacked in outputs]

    def logs(self) -> Logs:
        return {}

    last_logs = logs

    def take_batches(self) -> Iterator[Preds]:
        """The outputs of each batch since last time, which it then forgets."""
        self.settle()
        parts, self._parts = self._parts, []
        for part in parts:
            leaves, structure = jax.tree.flatten(part.outputs)
            has_rows = part.own is None or part.own.stop > part.own.start
            for arrays in zip(*leaves, strict=True) if has_rows else ():
                outputs = jax.tree.unflatten(structure, [np.asarray(a)[None] for a in arrays])
                yield self._joined([part._replace(outputs=outputs)])

    def batch_logs(self) -> Logs:
        self.settle()
        return {"outputs": self._joined(self._parts[-1:])}

    def joined(self) -> Preds:
        """All the predictions, in order."""
        return self._joined(self._parts, self._source.order)

    def _joined(self, parts: list[Part], order: np.ndarray | None = None) -> Preds:
        """An ensemble's outputs arrive with the members last, and leave with them first."""
        joined = join_batches(parts, order, not self._joins)
        if not self._engine.member_labels:
            return joined
        return jax.tree.map(lambda leaf: np.moveaxis(leaf, -1, 0).copy(), joined)
