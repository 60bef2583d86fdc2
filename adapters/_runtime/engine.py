"""Opens a model's data, checks it, and keeps a compiled program for each batch shape."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import numpy as np

from adapters._core.batch import Batch, count_rows, input_names, is_regular, label_input
from adapters._core.devices import free_bytes
from adapters._core.errors import listing, refuse, warn
from adapters._core.members import MemberNames
from adapters._core.paths import by_path
from adapters._core.trees import Array, PyTree, require_fit, seed_key, shapes_of
from adapters._core.wrapper import with_calling
from adapters._data.arrays import take
from adapters._data.convert import narrow
from adapters._data.inputs import open_source, read
from adapters._data.source import Block, Columns, DataSpec, Options, Source
from adapters._data.weights import ClassWeights
from adapters._runtime import data_checks
from adapters._runtime.data_checks import LabelChecks, check_predictions
from adapters._runtime.initialize import (
    Computed,
    Regroup,
    Restart,
    StartingWeights,
    compute_in_place,
)
from adapters._runtime.model_checks import ModeChecks, PrecisionChecks
from adapters._runtime.programs import (
    Donating,
    PredictProgram,
    Program,
    TestProgram,
    TrainProgram,
    flush_program,
)
from adapters._runtime.state_store import StateStore, fixed_in_new_state, has_x64
from adapters._runtime.traced_step import Inputs, Settings
from adapters._sharding import batches
from adapters._sharding.batches import Rows
from adapters._sharding.mesh_tracing import steps_for, under
from adapters._sharding.placement import OneDevice, Placement, by_default
from adapters._step import update
from adapters._step.forward import losses_call_module, require_values
from adapters._step.objective import is_known, start_mean_weights
from adapters._step.optimizers import find_rates
from adapters._step.preprocess import Preprocess
from adapters._step.state import TrainState
from adapters._step.steps import Steps


class Checks:
    """The checks of one model."""

    def __init__(
        self, precision: str | None, preprocess: Preprocess | None, processes: int
    ) -> None:
        self._precision, self._preprocess = PrecisionChecks(precision, processes), preprocess
        self._labels = weakref.WeakKeyDictionary[Program, LabelChecks]()
        self._alone = processes == 1
        self.modes = ModeChecks(preprocess)
        self.start_again()

    def start_again(self) -> None:
        """Check predictions again, as new losses or metrics require."""
        self._predictions_seen = False

    def labels(self, program: TrainProgram | TestProgram, settings: Settings) -> LabelChecks:
        if program not in self._labels:
            self._labels[program] = LabelChecks(program, self._preprocess, settings)
        return self._labels[program]

    def data(self, program: Program, settings: Settings, state: StateStore, source: Source) -> None:
        """Check that the labels, the predictions and the inputs suit the step."""
        if isinstance(program, TrainProgram | TestProgram):
            self.labels(program, settings).before(source)
            if self._alone and not self._predictions_seen:
                check_predictions(program, settings, state, source.sample)
                self._predictions_seen = True
        self._precision.check(program, state, source.sample)


MakeSteps = Callable[..., Steps]


class BaseEngine:
    """The part of `Engine` that reads no data source. Its `steps` are `make(adapter, **options)`.

    Attributes:
        sample: The shapes of the batch that the state was built from.
        version: Replaced whenever the programs that were handed out no longer hold.
    """

    settings: Settings
    checks: Checks

    def __init__(
        self, make: MakeSteps, start: StartingWeights, settings: Settings, seed: int, **options: Any
    ) -> None:
        self.make_steps, self.seed = make, seed
        self._state: StateStore | None = None
        self.sample: Batch | None = None
        self.options: dict[str, Any] = options
        self._place(settings, start)

    def configure(
        self,
        start: StartingWeights | None = None,
        regroup: Regroup | None = None,
        **changes: Any,
    ) -> None:
        """Make the steps anew, with some options changed. An error changes nothing.

        Pass `regroup` if layers of the user's own module have been frozen or unfrozen.
        """
        start, options = (start or self.start).with_automatic_axes(), self.options | changes
        if start.adapter._get_calling().optimized != (
            optimized := options["optimizer"] is not None
        ):
            start = start._replace(adapter=with_calling(start.adapter, optimized=optimized))
        steps = self._steps_for(self.placement, start, options)
        if self.built:
            restart = Restart(steps, changes.keys(), regroup, self.rate_paths.values())
            if restart.is_needed or changes.keys() & {"loss", "loss_weights"}:
                self._carry_over(restart)
            self.state.freeze = steps.recipe.freeze  # The old one holds the old adapter's weights.
        if changes.keys() & {"loss", "metrics"}:
            self.checks.start_again()
        self.start: StartingWeights = start
        self.options, self.steps, self.recipe = options, steps, steps.recipe
        signature = steps.adapter.input_signature()
        self._input_names, self._label_input = input_names(signature), label_input(signature)
        self._forget()

    def follow_mesh(self) -> None:
        """Take the mesh that the user has set, unless the model has a place already."""
        if not self.built and isinstance(self.placement, OneDevice):
            placement = by_default(self.start.adapter)
            self._place(self.settings._replace(placement=placement), self.start)

    def steps_on(self, placement: Placement) -> Steps:
        return self._steps_for(placement, self.start, self.options)

    def recompile(self, **changes: Any) -> None:
        """Like `configure`, and follow what the user has frozen or unfrozen on their module."""
        old, start = self.start, self.start.refrozen()
        regroup = None if start is old else lambda *weights: old.adapter._refrozen(*weights)[1:]
        self.configure(start, regroup, **changes)

    def unbuild(self) -> None:
        self._state = self.sample = None

    def run_eagerly(self, eager: bool) -> None:
        self.settings = self.settings._replace(eager=eager)
        self._forget()

    @property
    def built(self) -> bool:
        return self._state is not None

    @property
    def state(self) -> StateStore:
        if self._state is None:
            raise RuntimeError(
                "The model has no weights yet, because it has seen no data. "
                "Call model.init(x), fit or load first."
            )
        return self._state

    def abstract_state(self, batch: Batch) -> TrainState:
        """The shapes of the state: of the live one, or of the one that this batch would build."""
        if self.built:
            with self.state.borrowed() as state:
                return shapes_of(state)
        key = jax.eval_shape(lambda: jax.random.PRNGKey(0))
        return shapes_of(jax.eval_shape(self.steps.init, key, shapes_of(batch)))

    def build(self, batch: Batch) -> None:
        """Make the state, unless there is one. One that was loaded without a sample must fit."""
        if self.sample is not None:
            return
        batch = batches.first_row(batch, self.peers)
        key = seed_key(self.seed)
        if not self.built:
            require_values(self.start.adapter)
            state, new = self._computed(self.steps.init, key, batch)
            self.adopt(state, shapes_of(batch))
            return self.state.claim(new)
        if not self.is_lent(batch):
            loaded, needed = self.abstract_state(batch), jax.eval_shape(self.steps.init, key, batch)
            for field in ("params", "states"):
                require_fit(field, *(by_path(getattr(one, field)) for one in (loaded, needed)))
        self.sample = shapes_of(batch)

    def is_lent(self, batch: Batch) -> bool:
        """Whether the losses call the module themselves, so this batch need not be its input."""
        return losses_call_module(self.recipe.objective, batch)

    def adopt(self, state: TrainState, sample: Batch | None = None) -> None:
        """Make this the live state. With the first state, keep the shapes of its `sample`."""
        if self._state is None:
            self._state, self.sample = StateStore(state, self.placement, self.recipe.freeze), sample
        elif self._state.set(state):
            self._forget()

    def compute(self, f: Callable[..., TrainState], *arguments: PyTree) -> TrainState:
        """Run a function that makes a state, so that each array is born where it belongs."""
        return self._computed(f, *arguments).state

    def flush(self) -> None:
        """Update from the batches that are left over from accumulating."""
        if self.waiting(held_too=True):
            self._flush.run(self.state, first=True, may_fail=True)

    def waiting(self, held_too: bool = False) -> int:
        """The batches accumulated since the last update. `held_too` counts stopped members too."""
        return self.state.number("pending/batches") if "pending/batches" in self.state.paths else 0

    def learning_rates(self) -> dict[str, float]:
        """The exposed learning rates, by log key."""
        return {key: self.state.number(path) for key, path in self.rate_paths.items()}

    @functools.cached_property
    def rate_paths(self) -> dict[str, str]:
        """Where the state holds each exposed learning rate, by log key."""
        optimizers = self.recipe.optimizers
        return find_rates(self.state.paths, optimizers.patterns if optimizers else [])

    @functools.cached_property
    def rows(self) -> Rows:
        """Where the rows of a batch go."""
        with self.state.borrowed() as state:
            return self.placement.rows(state.params, state.states)

    @functools.cached_property
    def _flush(self) -> Donating:
        inputs = Inputs(self.abstract_state(Batch(None)), Batch(None), fixed=self.state.fixed)
        return flush_program(self.steps, self.settings, inputs)

    def _follow_x64(self) -> None:
        if self.built and self.state.narrow():
            self._forget()

    def _forget(self) -> None:
        """Drop all that was derived from the steps or from the shapes of the state."""
        self.version = object()
        for cached in ("rate_paths", "rows", "_flush"):
            vars(self).pop(cached, None)

    def _place(self, settings: Settings, start: StartingWeights) -> None:
        self.placement = placement = settings.placement.for_module(start.adapter)
        self.settings, self.peers = settings._replace(placement=placement), placement.peers
        precision, preprocess = self.options.get("precision"), self.options["preprocess"]
        self.checks = Checks(precision, preprocess, self.peers.count)
        self.configure(start)

    def _steps_for(self, placement: Placement, start: StartingWeights, options: Any) -> Steps:
        return steps_for(placement, functools.partial(self.make_steps, **options), start.adapter)

    def _computed(self, f: Callable[..., TrainState], *arguments: PyTree) -> Computed:
        if not self.settings.eager:
            return compute_in_place(f, arguments, self.placement)
        with self.placement.entered():
            return Computed(f(*jax.device_put(arguments)))

    def _carry_over(self, restart: Restart) -> None:
        """Finish the old steps' update, and give a new optimizer or `freeze` a state of its own."""
        self._follow_x64()
        if restart.is_needed:
            jax.eval_shape(restart.state_after, self.abstract_state(Batch(None)))
        self.flush()
        if restart.is_needed:
            with self.state.borrowed() as state:
                new = self.compute(restart.state_after, state)
                self.state.set(new, restart.steps.recipe.freeze)


P = TypeVar("P", bound=Program)

_MANY_SHAPES = 16
_ONE_ARRAY = jax.tree.structure(Batch(0))


class ProgramsByShape:
    """A cache of programs, which warns once if the batches come in very many shapes."""

    def __init__(self) -> None:
        self._programs: dict[tuple[Hashable, ...], Any] = {}
        self._warned = False

    def clear(self) -> None:
        self._programs = {}

    def get(
        self, kind: type[P], data: Batch, stacked: int, rows: int | None, make: Callable[[Batch], P]
    ) -> P:
        """The program for batches like `data` less `stacked` leading axes, with `rows` if given."""
        leaves, structure = jax.tree.flatten(data)
        first, rest = ((), stacked) if rows is None else ((rows,), stacked + 1)
        shapes = [(first + leaf.shape[rest:], leaf.dtype) for leaf in leaves]
        key = (kind, has_x64(), structure, *shapes)
        if (program := self._programs.get(key)) is None:
            batch = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*s) for s in shapes])
            self._programs[key] = program = make(batch)
            if program.traced.jaxpr is not None:
                self._warn_of_many(kind, batch)
        return program

    def predicting(self, x: Array) -> PredictProgram | None:
        """The program that predicts for one array like this, if there is one."""
        return self._programs.get((PredictProgram, has_x64(), _ONE_ARRAY, (x.shape, x.dtype)))

    def working_bytes(self) -> int:
        """Roughly the most memory that any program needs beside its arguments."""
        programs = list(self._programs.values())  # Another thread may add one meanwhile.
        return max(program.traced.working_bytes for program in programs)

    def _warn_of_many(self, kind: type[P], batch: Batch) -> None:
        count = sum(key[0] is kind for key in list(self._programs))
        if count > _MANY_SHAPES and not self._warned:
            self._warned = True
            warn(
                f"This model has compiled {count} versions of one step, because JAX compiles anew "
                f"for each batch shape; the latest is {jax.tree.map(np.shape, batch.x)}. Rows add "
                "at most batch_size shapes, but other axes have no bound. To compile less, pad "
                "sequences to a few fixed lengths, and keep batch_size small and fixed."
            )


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

    roster = MemberNames({})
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
        self._shelf = ProgramsByShape()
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
        data: Any = read(x, y, None, layout, whole=True)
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

    def layout(self, batch_size: int | None = None, predicting: bool = False) -> DataSpec:
        """How to read data for this model. New columns are kept only if `prepare` succeeds."""
        objective, preprocessed = self.recipe.objective, self.options["preprocess"] is not None
        inputs, required = ([], []) if preprocessed else self._input_names
        # A batch that only the losses read says nothing of the module's own input.
        sample = None if predicting and objective.calls_module else self.sample
        return DataSpec(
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

    def open(self, data: Any, layout: DataSpec, class_weight: Any = None, **given: Any) -> Source:
        """A source that suits the devices. `given` are fields of its `Options`."""
        self._follow_x64()
        known = self._output_shape, self.recipe.objective.wants_classes, self._check_classes
        by_class = None if class_weight is None else ClassWeights(class_weight, *known)
        options = Options(processes=self.peers.count, class_weight=by_class)._replace(**given)
        if not isinstance(self.placement, OneDevice):
            options = options._replace(may_reside=False)
        return open_source(data, layout, options)

    def prepare(self, kind: type[P], source: Source, layout: DataSpec, samples: bool = False) -> P:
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
                data_checks.require_weights_read(program, self.recipe.allow)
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
        """Find or make a program. An eager step is rehearsed on `example()`."""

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
                self.set_mean_weights(dict.fromkeys(unseen, start_mean_weights()))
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
        if skipped := self.start.adapter._info().skipped(kind):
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
        means = data_checks.mean_weights(source, ignored if "y" in kept else None, self.peers)
        if not training:
            return
        entries = self.mean_weights()
        # A loop over `train_on_batch` is one stream, whose mean goes on from call to call.
        goes_on = {k for k, entry in entries.items() if not is_known(entry)}
        keys = entries.keys() | by_path(batch.sample_weight, "sample_weight").keys()
        keys -= set() if source.is_from_user else goes_on
        means = means if "sample_weight" in kept else {}
        self.set_mean_weights({key: start_mean_weights(means.get(key)) for key in keys})

    def _kept(self, batch: Batch, training: bool) -> Collection[str]:
        """The fields of such a batch that reach the step as they are."""
        if (preprocess := self.options["preprocess"]) is None:
            return Batch._fields
        return under(self.placement, preprocess.keeps, batch, training)

    def _check_classes(self, shape: tuple[int, ...] | None, batch: Batch, keys: list[int]) -> None:
        if keys and "y" in self._kept(_first_rows(batch), True):
            data_checks.require_classes(self.recipe.objective, shape, np.asarray(batch.y), keys)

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
            name = self.start.adapter._get_calling().method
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
                self.adopt(self.compute(fitted, state.replace(pending=update.empty())))

    def _output_shape(self, batch: Batch) -> tuple[int, ...] | None:
        inputs = _first_rows(batch)
        preds, _ = jax.eval_shape(self.steps.predict, self.abstract_state(inputs), inputs)
        return getattr(preds, "shape", None)


def _first_rows(batch: Batch) -> Batch:
    """The shapes of a few inputs and labels, as a step would get them."""
    few = take(batch, slice(2)) if is_regular(batch) else batch
    return shapes_of(narrow(Batch(few.x, few.y)))
