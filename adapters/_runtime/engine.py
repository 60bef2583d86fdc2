"""A model's steps with its state: builds that once, and keeps a program for each batch shape."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from adapters._core.batch import Batch, count_rows, input_names, is_regular, label_input
from adapters._core.contract import Adapter, calling_of
from adapters._core.keys import seed_key
from adapters._core.paths import by_path
from adapters._core.platforms import free_bytes
from adapters._core.roster import Roster
from adapters._core.trees import Array, PyTree, require_fit, shapes_of
from adapters._core.wrapping import with_calling
from adapters._data import opening
from adapters._data.arrays import take
from adapters._data.class_weights import ClassWeights
from adapters._data.layout import Columns, Layout
from adapters._data.narrowing import narrow
from adapters._data.source import Block, Options, Source
from adapters._runtime import global_batches
from adapters._runtime.checks import Checks
from adapters._runtime.fixed import at_first
from adapters._runtime.initialize import Computed, compute_in_place
from adapters._runtime.live_state import LiveState
from adapters._runtime.placement import OneDevice, Placement, by_default
from adapters._runtime.programs import PredictProgram, TestProgram
from adapters._runtime.restarting import Restart
from adapters._runtime.rows import Rows
from adapters._runtime.shelf import P, Shelf
from adapters._runtime.starting_weights import StartingWeights
from adapters._runtime.traced import Inputs, Settings
from adapters._runtime.training import Donating, TrainProgram, flush_program
from adapters._runtime.under_mesh import steps_for
from adapters._step import accumulate
from adapters._step.first_weights import require_values
from adapters._step.forward import losses_call_module
from adapters._step.learning_rates import find_rates
from adapters._step.state import TrainState
from adapters._step.steps import Steps

MakeSteps = Callable[..., Steps]


class Engine:
    """What a `Model` delegates to. Its `steps` are `make(adapter, **options)`.

    Attributes:
        sample: The shapes of the batch that the state was built from.
        directions: For each log key seen so far, whether higher is better.
        passes: How many passes over a stream earlier fits have begun.
        version: Replaced whenever the programs that were handed out no longer hold.
        roster: The members of an ensemble. A lone model has none.
    """

    settings: Settings
    checks: Checks
    roster = Roster({})

    def __init__(
        self, make: MakeSteps, start: StartingWeights, settings: Settings, seed: int, **options: Any
    ) -> None:
        self.make_steps, self.seed = make, seed
        self._state: LiveState | None = None
        self.sample: Batch | None = None
        self.columns: Columns = {}
        self.passes = 0
        self.directions: dict[str, bool | None] = {}
        self._shelf, self._unchecked = Shelf(), False
        self.options: dict[str, Any] = options
        self._place(settings, start)

    def configure(
        self, start: StartingWeights | None = None, thawed: Adapter | None = None, **changes: Any
    ) -> None:
        """Make the steps anew, with some options changed. An error changes nothing."""
        start, options = (start or self.start).with_automatic_axes(), self.options | changes
        if calling_of(start.adapter).optimized != (optimized := options["optimizer"] is not None):
            start = start._replace(adapter=with_calling(start.adapter, optimized=optimized))
        steps = self._steps_for(self.placement, start, options)
        if self.built:
            restart = Restart(steps, changes.keys(), thawed, self.rate_paths.values())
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
        start = self.start.refrozen()
        self.configure(start, None if start is self.start else self.start.adapter, **changes)

    def another(self, start: StartingWeights | None = None, **changes: Any) -> "Engine":
        """An engine with the same options but for these, and with no state yet."""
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
            adapter = with_calling(self.start.adapter, method=name, aside=True)
            # `preprocess` is for the inputs of the forward pass.
            start = self.start._replace(adapter=adapter)
            self._by_method[name] = self.another(start, preprocess=None)
        other = self._by_method[name]
        other.columns = self.columns
        if self.built:  # Its inputs are not those of the sample, and cannot test the weights.
            other._state, other.sample = self._state, Batch(None)  # noqa: SLF001
        return other

    def run_eagerly(self, eager: bool) -> None:
        self.settings = self.settings._replace(eager=eager)
        self._forget()

    @property
    def members(self) -> Sequence["Engine"]:
        """The engines of the models that this one runs."""
        return [self]

    @property
    def built(self) -> bool:
        return self._state is not None

    @property
    def state(self) -> LiveState:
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

    def build(self, batch: Batch) -> None:
        """Make the state, unless there is one. One that was loaded without a sample must fit."""
        if self.sample is not None:
            return
        batch = global_batches.first_row(batch, self.peers)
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
        """Whether such a batch is for the losses to read, and need not be the module's input."""
        return losses_call_module(self.recipe.objective, batch)

    def adopt(self, state: TrainState, sample: Batch | None = None) -> None:
        """Make this the state. A first one comes with the shapes of the batch that it is for."""
        if self._state is None:
            self._state, self.sample = LiveState(state, self.placement, self.recipe.freeze), sample
            self._by_method.clear()
        elif self._state.set(state):
            self._forget()

    def keep_columns(self, columns: Columns) -> None:
        """Read data frames in this order of columns from now on."""
        self.columns = columns

    def compute(self, f: Callable[..., TrainState], *arguments: PyTree) -> TrainState:
        """Run a function that makes a state, so that each array is born where it belongs."""
        return self._computed(f, *arguments).state

    def layout(self, batch_size: int | None = None, predicting: bool = False) -> Layout:
        """What the data needs to know. Its columns count only once `prepare` has succeeded."""
        objective, preprocessed = self.recipe.objective, self.options["preprocess"] is not None
        inputs, required = ([], []) if preprocessed else self._input_names
        return Layout(
            inputs=inputs,
            required_inputs=required,
            outputs=objective.output_keys,
            input_rank=getattr(self.sample and self.sample.x, "ndim", None),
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
        known = self._output_shape, self.recipe.objective.wants_classes
        by_class = None if class_weight is None else ClassWeights(class_weight, *known)
        options = Options(processes=self.peers.count, class_weight=by_class)._replace(**given)
        if not isinstance(self.placement, OneDevice):
            options = options._replace(may_reside=False)
        return opening.open_source(data, layout, options)

    def prepare(self, kind: type[P], source: Source, layout: Layout, samples: bool = False) -> P:
        """Build if need be, trace the step, and check the data, all before anything changes.

        If the caller `samples`, noise in the predictions is what it asked for.
        """
        batch, fresh, start = source.sample, not self.built, self.start
        try:
            self.get_ready(kind, batch)
            rows = count_rows(batch) * self.peers.count if self.peers.count > 1 else None
            program = self._program(kind, batch, 0, rows, lambda: batch)
            self.checks.data(program, self.settings, self.state, source)
            self._unchecked = samples
            if not samples:
                self.checks.modes(program, self.steps, self.state)
        except Exception:
            if fresh:  # Bad data must not decide the shapes of the weights.
                self._state = self.sample = None
                self.configure(start)
            raise
        if isinstance(program, TrainProgram | TestProgram):
            for key, index, _ in program.report.keys:
                self.directions[key] = program.report.readings[index].higher_is_better
        self.keep_columns(layout.columns)
        return program

    def get_ready(self, kind: type[P], batch: Batch) -> None:
        """Build if need be, and give the state the form that it has in such a program."""
        self.build(batch)
        if (released := self.start.released()) is not self.start:
            self.configure(released)
        if kind is TrainProgram and self.peers.count == 1:
            self._make_room(shapes_of(batch))

    def keep_on_device(self, *sources: Source) -> None:
        """Let prepared data stay there, in half of the memory that the steps leave."""
        for source in sources:
            if (room := free_bytes()) is not None:
                room = max(room - self._shelf.working_bytes(), 0) // 2
            source.reside(room)

    def program(self, kind: type[P], block: Block) -> P:
        stacked, rows = (1, None) if block.picks is None else (0, block.rows)
        return self._program(kind, block.data, stacked, rows, lambda: block.batch(0))

    def known_program(self, x: Array) -> PredictProgram | None:
        """The program that predicts for one array like this, if it has been traced and checked."""
        return None if self._unchecked else self._shelf.predicting(x)

    def abstract_program(self, batch: Batch) -> TrainProgram:
        """The training program for a batch of these shapes, with nothing built or changed."""
        state = self.abstract_state(batch)
        if state.pending is not None:
            state = jax.eval_shape(self.steps.fitted, state, batch)
        inputs = Inputs(state, batch, fixed=at_first(self.recipe.freeze, state))
        return TrainProgram(self.steps, self.settings._replace(eager=False), inputs)

    def flush(self) -> None:
        """Update from the batches that are left over from accumulating."""
        if self.waiting(held_too=True):
            self._flush.run(self.state, first=True, may_fail=True)

    def waiting(self, held_too: bool = False) -> int:
        """The batches accumulated since the last update, by the members that train or all."""
        return self.state.number("pending/batches") if "pending/batches" in self.state.paths else 0

    def has_lost_members(self) -> bool:
        """Whether any have diverged while the run went on."""
        return False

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

    def _forget(self) -> None:
        self._shelf.clear()
        self._by_method: dict[str, Engine] = {}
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
        if restart.is_needed:
            jax.eval_shape(restart.state_after, self.abstract_state(Batch(None)))
        self.flush()
        if restart.is_needed:
            with self.state.borrowed() as state:
                new = self.compute(restart.state_after, state)
                self.state.set(new, restart.steps.recipe.freeze)

    def _program(
        self,
        kind: type[P],
        data: Batch,
        stacked: int,
        rows: int | None,
        example: Callable[[], Batch],
    ) -> P:
        """As for `Shelf.get`. An eager step is rehearsed on the `example`."""

        def rehearse(step: Callable[..., PyTree]) -> PyTree:
            return self.state.call(step, jax.device_put(example()), 0)

        def make(batch: Batch) -> P:
            if kind is TrainProgram:
                self._make_room(batch)
            inputs = Inputs(self.abstract_state(batch), batch, rehearse, self.state.fixed)
            return kind(self.steps, self.settings, inputs)

        return self._shelf.get(kind, data, stacked, rows, make)

    def _make_room(self, batch: Batch) -> None:
        """Fit the sums of gradients to the loss terms of such a batch, if none are in use."""
        if "pending/batches" not in self.state.paths or self.waiting():
            return
        with self.state.borrowed() as state:
            names = list(jax.eval_shape(self.steps.fitted, state, batch).pending.groups)
            if state.pending.groups.keys() != set(names):
                fitted = functools.partial(self.steps.fitted, to=names)
                self.adopt(self.compute(fitted, state.replace(pending=accumulate.empty())))

    def _output_shape(self, batch: Batch) -> tuple[int, ...] | None:
        few = take(batch, slice(2)) if is_regular(batch) else batch
        inputs = shapes_of(narrow(Batch(few.x, few.y)))
        preds, _ = jax.eval_shape(self.steps.predict, self.abstract_state(inputs), inputs)
        return getattr(preds, "shape", None)
