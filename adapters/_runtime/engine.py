"""Opens a model's data, checks it, and keeps a compiled program for each batch shape."""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from adapters._core.batch import Batch, count_rows, is_regular
from adapters._core.contract import calling_of, declared_by
from adapters._core.errors import listing
from adapters._core.paths import by_path
from adapters._core.platforms import free_bytes
from adapters._core.refusals import refuse
from adapters._core.roster import Roster
from adapters._core.trees import Array, PyTree, shapes_of
from adapters._core.wrapping import with_calling
from adapters._data import opening
from adapters._data.arrays import take
from adapters._data.class_weights import ClassWeights
from adapters._data.layout import Columns, Layout
from adapters._data.narrowing import narrow
from adapters._data.source import Block, Options, Source
from adapters._runtime import weighting
from adapters._runtime.base_engine import BaseEngine, MakeSteps
from adapters._runtime.fixed import fixed_in_new_state
from adapters._runtime.placement import OneDevice
from adapters._runtime.programs import PredictProgram, TestProgram
from adapters._runtime.shelf import P, Shelf
from adapters._runtime.starting_weights import StartingWeights
from adapters._runtime.traced import Inputs, Settings
from adapters._runtime.training import TrainProgram
from adapters._runtime.under_mesh import under
from adapters._step import accumulate, mean_weights
from adapters._step.preprocess import Preprocess
from adapters._step.state import TrainState
from adapters._step.steps import Steps

if TYPE_CHECKING:
    from adapters._runtime.link import Link

_KINDS = {TrainProgram: "train", TestProgram: "test", PredictProgram: "predict"}


class Engine(BaseEngine):
    """What a `Model` delegates to.

    Attributes:
        chosen_hyperparams: The user's values for those that the optimizer's state holds.
        columns: The order in which the columns of data frames are read.
        directions: For each log key seen so far, whether higher is better.
        left_hyperparams: Their values after the last `fit` or `load`. None during a `fit`.
        link: What keeps the user's own module up to date, if that trains in place.
        origin: A step, and where the params came from at that step: the paths that were loaded,
            or the checkpoint folder of the `fit` that ended there. None once they are assigned.
        passes: How many passes over a stream earlier fits have begun.
        roster: The members of an ensemble. A lone model has none.
    """

    roster = Roster({})
    link: "Link | None" = None
    origin: tuple[int, frozenset[str] | Path] | None = None
    _skipped: tuple[Steps, Preprocess] | None = None  # The forward pass, beside another method.

    def __init__(
        self, make: MakeSteps, start: StartingWeights, settings: Settings, seed: int, **options: Any
    ) -> None:
        self.columns: Columns = {}
        self.passes = 0
        self.chosen_hyperparams: dict[str, Any] = {}
        self.left_hyperparams: dict[str, Any] | None = {}
        self.directions: dict[str, bool | None] = {}
        self._shelf = Shelf()
        self._preparing = threading.RLock()  # Several threads may make a model's first call.
        super().__init__(make, start, settings, seed, **options)

    def another(self, start: StartingWeights | None = None, **changes: Any) -> "Engine":
        """A new engine with no state yet, whose options are ours with these `changes`."""
        options = self.options | changes
        return Engine(self.make_steps, start or self.start, self.settings, self.seed, **options)

    def for_method(self, name: str) -> "Engine":
        """An engine that predicts by another method of the module, from the same state."""
        if not self.built and self.start.adapter.initial_weights() is None:
            raise RuntimeError(
                f"The model has no weights yet, and the method {name!r} may not make them all. "
                "Call model.init(x), fit or load first."
            )
        if name not in self._by_method:
            adapter = with_calling(self.start.adapter, method=name, is_side_call=True)
            # `preprocess` is for the inputs of the forward pass.
            start = self.start._replace(adapter=adapter)
            self._by_method[name] = self.another(start, preprocess=None)
            if preprocess := self.options["preprocess"]:
                self._by_method[name]._skipped = self.steps, preprocess  # noqa: SLF001
        other = self._by_method[name]
        other.columns = self.columns
        if self.built:  # Its inputs are not those of the sample, and cannot test the weights.
            other._state, other.sample = self._state, Batch(None)  # noqa: SLF001
        return other

    @property
    def members(self) -> Sequence["Engine"]:
        """The engines of the models that this one runs."""
        return [self]

    def init(self, x: Any, y: Any) -> None:
        """Build from the first rows of the user's data."""
        layout = self.layout()
        data: Any = opening.read(x, y, None, layout, whole=True)
        data = [data] if isinstance(data, Batch) and not is_regular(data) else data
        source = self.open(data, layout, may_reside=False, processes=1)
        if source.one_shot:
            raise ValueError(
                "init would use up the iterator's first batch. Pass one batch of arrays, or leave "
                "init out: fit, evaluate and predict build the model and lose no batch."
            )
        self.build(source.sample)
        if self.sample is not None and self.is_lent(self.sample):  # It may be no input at all.
            self.sample = shapes_of(source.sample)
        self.keep_columns(layout.columns)

    def adopt(self, state: TrainState, sample: Batch | None = None) -> None:
        if not self.built:
            self._by_method.clear()  # Those engines have built states of their own.
        super().adopt(state, sample)

    def loaded(self, step: int) -> frozenset[str]:
        """The paths of the params that were loaded at this step."""
        at, paths = self.origin or (None, None)
        return paths if at == step and isinstance(paths, frozenset) else frozenset()

    def keep_columns(self, columns: Columns) -> None:
        """Read data frames in this order of columns from now on."""
        self.columns = columns

    def layout(self, batch_size: int | None = None, predicting: bool = False) -> Layout:
        """How to read data for this model. New columns are kept only if `prepare` succeeds."""
        objective, preprocessed = self.recipe.objective, self.options["preprocess"] is not None
        inputs, required = ([], []) if preprocessed else self._input_names
        # A batch that only the losses read says nothing of the module's own input.
        sample = None if predicting and objective.calls_module else self.sample
        return Layout(
            inputs=inputs,
            required_inputs=required,
            outputs=objective.output_keys,
            built_on=None if sample is None else sample.x,
            reads_features=self._reads_features,
            columns=dict(self.columns),
            label_input=self._label_input,
            wants_labels=objective.reads_labels or self._label_input is not None,
            preprocessed=preprocessed,
            lent=objective.calls_module and not predicting,
            predicting=predicting,
            batch_size=batch_size,
        )

    def open(self, data: Any, layout: Layout, class_weight: Any = None, **given: Any) -> Source:
        """A source that suits the devices. `given` are fields of its `Options`."""
        self._follow_x64()
        known = self._output_shape, self.recipe.objective.wants_classes, self._check_classes
        by_class = None if class_weight is None else ClassWeights(class_weight, *known)
        options = Options(processes=self.peers.count, class_weight=by_class)._replace(**given)
        if not isinstance(self.placement, OneDevice):
            options = options._replace(may_reside=False)
        return opening.open_source(data, layout, options)

    def prepare(self, kind: type[P], source: Source, layout: Layout, samples: bool = False) -> P:
        """Build if need be, trace the step, and check the data, all before anything changes.

        `samples` says that the caller wants random predictions, so dropout is not refused.
        """
        batch = source.sample
        with self._preparing, self._unbuilt_after_error():
            self._require_other_input(batch)
            self.get_ready(kind, batch)
            if kind is not PredictProgram:
                self._weigh(source, training=kind is TrainProgram)
            rows = count_rows(batch) * self.peers.count if self.peers.count > 1 else None
            program = self._program(kind, batch, 0, rows, lambda: batch)
            if isinstance(program, TrainProgram):
                weighting.require_weights_read(program, self.recipe.allow)
            self.checks.data(program, self.settings, self.state, source)
            self.checks.modes.check(program, self.steps, self.state, samples)
        if isinstance(program, TrainProgram | TestProgram):
            for key, index, _ in program.report.keys:
                self.directions[key] = program.report.readings[index].direction(key)
        self.keep_columns(layout.columns)
        return program

    def get_ready(self, kind: type[P], batch: Batch) -> None:
        """Build if need be, and give the state the structure that this kind of program takes."""
        self._follow_x64()
        self.build(batch)
        if (released := self.start.released()) is not self.start:
            self.configure(released)
        if kind is TrainProgram and self.peers.count == 1:
            self._make_room(shapes_of(batch))

    def keep_on_device(self, *sources: Source) -> None:
        """Keep each source on the device if it fits in half of the memory that the steps leave."""
        for source in sources:
            if (room := free_bytes()) is not None:
                room = max(room - self._shelf.working_bytes(), 0) // 2
            source.reside(room)

    def program(self, kind: type[P], block: Block) -> P:
        stacked, rows = (1, None) if block.picks is None else (0, block.rows)
        return self._program(kind, block.data, stacked, rows, lambda: block.batch(0))

    def known_program(self, x: Array) -> PredictProgram | None:
        """The program that predicts for one array like this, if it has been traced."""
        return self._shelf.predicting(x)

    def abstract_program(self, batch: Batch) -> TrainProgram:
        """The training program for a batch of these shapes, with nothing built or changed."""
        state = self.abstract_state(batch)
        if state.pending is not None:
            state = jax.eval_shape(self.steps.fitted, state, batch)
        inputs = Inputs(state, batch, fixed=fixed_in_new_state(self.recipe.freeze, state))
        return TrainProgram(self.steps, self.settings._replace(eager=False), inputs)

    def mean_weights(self) -> dict[str, np.ndarray]:
        if not any(path.startswith("mean_weights/") for path in self.state.paths):
            return {}  # To borrow the state would cut it from an ensemble's stack.
        with self.state.borrowed() as state:
            return jax.tree.map(np.array, state.mean_weights)

    def set_mean_weights(self, entries: Mapping[str, np.ndarray]) -> None:
        if not entries:
            return
        old = self.mean_weights()
        if any(not np.array_equal(old.get(key, ()), entry) for key, entry in entries.items()):
            with self.state.borrowed() as state:
                self.adopt(state.replace(mean_weights=self.placement.replicate({**old, **entries})))

    def has_lost_members(self) -> bool:
        """Whether any member of an ensemble has diverged while the others went on."""
        return False

    def _forget(self) -> None:
        super()._forget()
        self._shelf.clear()
        self._by_method: dict[str, Engine] = {}

    @contextlib.contextmanager
    def _unbuilt_after_error(self) -> Iterator[None]:
        """Bad data must not decide the shapes of the weights."""
        was_built, start = self.built, self.start
        try:
            yield
        except Exception:
            if not was_built:
                self.unbuild()
                self.configure(start)
            raise

    def _program(
        self,
        kind: type[P],
        data: Batch,
        stacked: int,
        rows: int | None,
        example: Callable[[], Batch],
    ) -> P:
        """Find or make a program, with `Shelf.get`. An eager step is rehearsed on `example()`."""

        def rehearse(step: Callable[..., PyTree]) -> PyTree:
            return self.state.call(step, jax.device_put(example()), 0)

        def trace(batch: Batch) -> P:
            inputs = Inputs(self.abstract_state(batch), batch, rehearse, self.state.fixed)
            return kind(self.steps, self.settings, inputs)

        def make(batch: Batch) -> P:
            self._require_nothing_skipped(_KINDS[kind])
            if kind is TrainProgram:
                self._make_room(batch)
            program = trace(batch)
            # Only a trace shows the weights that a loss or `preprocess` makes.
            sources = program.report.weight_sources if isinstance(program, TrainProgram) else ()
            if sources and (unseen := set(sources) - self.mean_weights().keys()):
                self.set_mean_weights(dict.fromkeys(unseen, mean_weights.start()))
                return trace(batch)
            return program

        return self._shelf.get(kind, data, stacked, rows, make)

    def _reads_features(self, batch: Batch) -> bool:
        """Whether a weight has the length of the batch's 1-D inputs, and no other length traces."""
        batch, length = shapes_of(batch), len(jax.tree.leaves(batch.x)[0])
        longer = jax.tree.map(lambda a: a.update(shape=[n + 1 for n in a.shape]), batch)
        fits = False
        try:
            state = self.abstract_state(batch)
            if any(length in weight.shape for weight in jax.tree.leaves(state.params)):
                jax.eval_shape(self.steps.predict, state, batch)
                fits = True
                jax.eval_shape(self.steps.predict, state, longer)
        except Exception:  # If the batch itself does not trace, the step will say why.
            return fits
        return False

    def _require_nothing_skipped(self, kind: str) -> None:
        if skipped := declared_by(self.start.adapter).skipped(kind):
            refuse(
                "skipped_override",
                self.recipe.allow,
                f"Only Keras's own loop calls {listing(skipped)}, so the standard one would run "
                "in its place. Move a loss into compute_loss, a metric into compute_metrics, and "
                "anything else into a subclass of adapters.Trainer.",
            )

    def _weigh(self, source: Source, training: bool) -> None:
        """Check that some of the data counts, and tell training what is known of its weights."""
        batch, ignored = source.sample, self.recipe.objective.ignore_label
        is_plain = batch.sample_weight is None and ignored is None
        kept = Batch._fields if is_plain else self._kept(batch, training)
        means = weighting.mean_weights(source, ignored if "y" in kept else None, self.peers)
        if not training:
            return
        entries = self.mean_weights()
        # A loop over `train_on_batch` is one stream, whose mean goes on from call to call.
        goes_on = {k for k, entry in entries.items() if not mean_weights.is_known(entry)}
        keys = entries.keys() | by_path(batch.sample_weight, "sample_weight").keys()
        keys -= set() if source.is_from_user else goes_on
        means = means if "sample_weight" in kept else {}
        self.set_mean_weights({key: mean_weights.start(means.get(key)) for key in keys})

    def _kept(self, batch: Batch, training: bool) -> Collection[str]:
        """The fields of such a batch that reach the step as they are."""
        if (preprocess := self.options["preprocess"]) is None:
            return Batch._fields
        return under(self.placement, preprocess.keeps, batch, training)

    def _check_classes(self, shape: tuple[int, ...] | None, batch: Batch, keys: list[int]) -> None:
        if keys and "y" in self._kept(_first_rows(batch), True):
            weighting.require_classes(self.recipe.objective, shape, np.asarray(batch.y), keys)

    def _require_other_input(self, batch: Batch) -> None:
        """Refuse to skip `preprocess` for inputs that the forward pass would send through it."""
        if self._skipped is None or "other_preprocess" in self.recipe.allow:
            return
        forward, preprocess = self._skipped
        try:
            jax.eval_shape(forward.predict, self.abstract_state(batch), Batch(batch.x))
        except Exception:  # In whatever way it fails, these are inputs of another kind.
            return
        if preprocess.fingerprint(Batch(batch.x)) is not None:
            name = calling_of(self.start.adapter).method
            refuse(
                "other_preprocess",
                self.recipe.allow,
                f"predict(method={name!r}) skips preprocess, but x could be an input of the model, "
                "which needs it. If it is, apply preprocess to x yourself, and then allow this.",
            )

    def _make_room(self, batch: Batch) -> None:
        """Fit the accumulators to this batch's loss terms, unless they hold gradients already."""
        if "pending/batches" not in self.state.paths or self.waiting():
            return
        with self.state.borrowed() as state:
            names = list(jax.eval_shape(self.steps.fitted, state, batch).pending.groups)
            if state.pending.groups.keys() != set(names):
                fitted = functools.partial(self.steps.fitted, to=names)
                self.adopt(self.compute(fitted, state.replace(pending=accumulate.empty())))

    def _output_shape(self, batch: Batch) -> tuple[int, ...] | None:
        inputs = _first_rows(batch)
        preds, _ = jax.eval_shape(self.steps.predict, self.abstract_state(inputs), inputs)
        return getattr(preds, "shape", None)


def _first_rows(batch: Batch) -> Batch:
    """The shapes of a few inputs and labels, as a step would get them."""
    few = take(batch, slice(2)) if is_regular(batch) else batch
    return shapes_of(narrow(Batch(few.x, few.y)))
