"""`Engine`: a model's configuration, steps and state, and a compiled program for each shape."""

import collections
import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import jax
import numpy as np

from adapters._core.batch import Batch, count_rows, input_names, is_regular, label_input
from adapters._core.compat import cached_property, has_x64
from adapters._core.devices import committed_to, free_bytes
from adapters._core.errors import listing, refuse, warn
from adapters._core.outputs import logits_or_all
from adapters._core.paths import by_path
from adapters._core.trees import Array, PyTree, require_fit, seed_key, shapes_of
from adapters._core.wrapper import with_calling
from adapters._data.arrays import take
from adapters._data.convert import narrow
from adapters._data.inputs import open_source, read
from adapters._data.padding import Fills
from adapters._data.source import Block, Columns, DataSpec, Options, Source
from adapters._data.weights import ClassWeights
from adapters._runtime import data_checks
from adapters._runtime.config import ModelConfig, Use
from adapters._runtime.data_checks import LabelChecks
from adapters._runtime.initialize import (
    Computed,
    Regroup,
    Restart,
    StartingWeights,
    compute_in_place,
)
from adapters._runtime.model_checks import ModeChecks, PrecisionChecks
from adapters._runtime.padder import Padder
from adapters._runtime.padding_checks import Findings
from adapters._runtime.parts import PartsProgram
from adapters._runtime.programs import (
    Donating,
    PredictProgram,
    Program,
    TestProgram,
    TrainProgram,
    flush_program,
)
from adapters._runtime.state_store import Access, StateStore, fixed_in_new_state
from adapters._runtime.traced_step import Inputs, Settings
from adapters._sharding import batches
from adapters._sharding.batches import Rows
from adapters._sharding.mesh_tracing import steps_for, under
from adapters._sharding.placement import OneDevice, Placement, by_default
from adapters._step import update
from adapters._step.forward import losses_call_module, require_values
from adapters._step.objective import is_known, start_mean_weights
from adapters._step.optimizers import find_rates, takes_total_steps
from adapters._step.preprocess import Preprocess
from adapters._step.state import TrainState
from adapters._step.steps import Steps
from adapters._step.trainer import make_steps

if TYPE_CHECKING:
    from adapters._runtime.link import Link

P = TypeVar("P", bound=Program)

_MANY_SHAPES = 16
_ONE_ARRAY = jax.tree.structure(Batch(0))


class Engine:
    """What a `Model` delegates to.

    Each change of the configuration or the state is made whole under `lock`. What reads for
    longer than it can hold that lock, as `predict` does, works on a `snapshot`.

    Attributes:
        sample: The shapes of the batch that the state was built from.
        version: Replaced whenever the programs that were handed out no longer hold.
        assignments: How often each option has been assigned.
        columns: The order in which the columns of data frames are read.
        directions: For each log key seen so far, whether higher is better.
        passes: How many passes over a stream earlier fits have begun.
        origin: A step, and where the params came from at that step: the paths that were loaded,
            or the checkpoint folder of the `fit` that ended there. None once they are assigned.
        unsaved: For each option that callbacks changed after that fit's last checkpoint: its
            value there, and the count of its `assignments` when the fit ended.
        chosen_hyperparams: The user's values for those that the optimizer's state holds.
        left_hyperparams: Their values after the last `fit` or `load`. None during a `fit`.
        link: What keeps the user's own module up to date, if that trains in place.
        member_labels: For an ensemble, what tells each member apart.
        member_values: The same by the name of the argument, with all its values as one text.
    """

    origin: tuple[int, frozenset[str] | str] | None = None
    unsaved: Mapping[str, tuple[Any, int]] = {}
    link: "Link | None" = None
    member_labels: tuple[str, ...] = ()
    member_values: Mapping[str, str] = {}
    _forward: "tuple[Steps, Preprocess] | None" = None  # For an engine of another method.
    _take_snapshot: "Callable[[], Engine] | None" = None  # For a snapshot, as is the next.
    _writes = 0

    def __init__(self, config: ModelConfig, start: StartingWeights, placement: Placement) -> None:
        self.config, self._access = config, Access()
        self.preprocess = None if config.preprocess is None else Preprocess(config.preprocess)
        self._state: StateStore | None = None
        self.sample: Batch | None = None
        self.columns: Columns = {}
        self.directions: dict[str, bool | None] = {}
        self.passes, self.assignments = 0, collections.Counter[str]()
        self.chosen_hyperparams: dict[str, Any] = {}
        self.left_hyperparams: dict[str, Any] | None = {}
        self._warned_of = set[str]()  # Its snapshots share this.
        self._place(placement, start)

    @property
    def seed(self) -> int:
        return self.config.seed or 0

    @property
    def members(self) -> Sequence["Engine"]:
        """The engines of the models that this one runs."""
        return [self]

    # Configuration

    def configure(
        self,
        start: StartingWeights | None = None,
        regroup: Regroup | None = None,
        **changes: Any,
    ) -> None:
        """Make the steps anew, with some options changed. An error changes nothing.

        Pass `regroup` if layers of the user's own module have been frozen or unfrozen.
        """
        with self.lock:
            config = self.config.replace(**changes)
            start = (start or self.start).with_automatic_axes()
            optimized = config.optimizer is not None
            if start.adapter._get_calling().optimized != optimized:
                start = start._replace(adapter=with_calling(start.adapter, optimized=optimized))
            steps = self._make_steps(config, start, self.placement)
            if self.built:
                self._carry_over(Restart(steps, changes.keys(), regroup, self.rate_paths.values()))
            if changes.keys() & {"loss", "metrics"}:
                self._predictions_checked = False
            if not self.built or changes.keys() - {"optimizer", "use_ema"}:
                self._findings = collections.defaultdict[Hashable, Findings](Findings)
            self.start: StartingWeights = start
            self.config, self.steps, self.step_config = config, steps, steps.step_config
            self.settings = Settings(self.placement, config.steps_per_execution, config.run_eagerly)
            self.assignments.update(changes.keys())
            self._info, signature = steps.adapter._info(), steps.adapter.input_signature()
            self._input_names, self._label_input = input_names(signature), label_input(signature)
            self._forget()

    def recompile(self, **changes: Any) -> None:
        """Like `configure`, and follow what the user has frozen or unfrozen on their module."""
        old, start = self.start, self.start.refrozen()
        regroup = None if start is old else lambda *weights: old.adapter._refrozen(*weights)[1:]
        self.configure(start, regroup, **changes)

    def follow_trainable(self) -> None:
        """Follow what is now frozen on the user's module, unless a link does so."""
        if self.link is None and self.start.refrozen() is not self.start:
            self.recompile()

    def follow_mesh(self) -> None:
        """Take the mesh that the user has set, unless the model has a place already."""
        with self.lock:
            if not self.built and isinstance(self.placement, OneDevice):
                self._place(by_default(self.start.adapter), self.start)

    def steps_on(self, placement: Placement) -> Steps:
        return self._make_steps(self.config, self.start, placement)

    def another(self, start: StartingWeights | None = None, **changes: Any) -> "Engine":
        """A new engine with no state yet, whose options are ours with these `changes`."""
        return Engine(self.config.replace(**changes), start or self.start, self.placement)

    def for_method(self, name: str | None) -> "Engine":
        """An engine that predicts by this method of the module, until this one next changes."""
        if name is None:
            return self
        if not self.built and self.start.adapter.initial_weights() is None:
            raise RuntimeError(
                f"The model has no weights yet, and the method {name!r} may not make them all. "
                "Call model.init(x), fit or load first."
            )
        with self.lock:
            if (other := self._by_method.get(name)) is None:
                adapter = with_calling(self.start.adapter, method=name, is_side_call=True)
                # `preprocess` is for the inputs of the forward pass.
                other = self.another(self.start._replace(adapter=adapter), preprocess=None)
                other.share_lock(self)
                if self.preprocess is not None:
                    other._forward = self.steps, self.preprocess  # noqa: SLF001
                if self.built:  # Its inputs are not the sample's, and cannot test the weights.
                    other._state, other.sample = self._state, Batch(None)  # noqa: SLF001
                self._by_method[name] = other
            other.columns = self.columns
            return other

    def _place(self, placement: Placement, start: StartingWeights) -> None:
        self.placement: Placement = placement.for_module(start.adapter)
        self.processes = self.placement.processes
        self._precision_checks = PrecisionChecks(self.config.precision, self.processes.count)
        self._mode_checks, self._predictions_checked = ModeChecks(self.preprocess), False
        self._label_checks = weakref.WeakKeyDictionary[Program, LabelChecks]()
        self.configure(start)

    def _make_steps(self, config: ModelConfig, start: StartingWeights, on: Placement) -> Steps:
        options: dict[str, Any] = config.having(Use.TRAINER) | {"inherited": config.inherited}
        options["pads"] = config.pad is not None
        if takes_total_steps(config.optimizer):
            options["optimizer"] = config.fit_optimizer
        make = functools.partial(make_steps, config.trainer, preprocess=self.preprocess, **options)
        return steps_for(on, make, start.adapter)

    def _carry_over(self, restart: Restart) -> None:
        """Finish the old steps' update, and give a new optimizer or `freeze` a state of its own."""
        freeze = restart.steps.step_config.freeze
        if restart.is_needed:
            self._follow_x64()
            jax.eval_shape(restart.state_after, self.abstract_state(Batch(None)))
            self.flush()
            with self.state.locked() as state:
                self.state.set(self.compute(restart.state_after, state), freeze)
        elif {"loss", "loss_weights"} & {*restart.changes}:
            self._follow_x64()
            self.flush()
        self.state.freeze = freeze  # The old one holds the old adapter's weights.

    def _forget(self) -> None:
        """Drop all that was derived from the steps or from the shapes of the state."""
        self.version = object()
        self._access.own.writes += 1
        self._programs: dict[tuple[Hashable, ...], Any] = {}  # A snapshot keeps the old ones.
        self._by_method: dict[str, Engine] = {}
        for cached in ("rate_paths", "rows", "_flush"):
            vars(self).pop(cached, None)

    # Threads

    @property
    def lock(self) -> contextlib.AbstractContextManager[Any]:
        return self._access.lock

    def share_lock(self, other: "Engine") -> None:
        """Use the lock of an engine whose state is bound up with this one's."""
        self._access = other._access  # noqa: SLF001
        if self._state is not None:
            self._state.access = self._access

    def following(self) -> contextlib.AbstractContextManager[None]:
        """A block that only catches up, so that no snapshot takes its changes for its own."""
        return self._access.following()

    def snapshot(self, method: str | None = None, sample: Batch | None = None) -> "Engine":
        """An engine for reading, with the present steps and weights whatever happens to this one.

        While it lives, a training step must first copy the state. The `sample` serves to build
        again, if a change since `prepare` has dropped the state.
        """
        with self.lock:
            source = self.for_method(method)
            if sample is not None:
                for member in source.members:
                    member.build(sample)
            pinned, copy = source.state.pin(), object.__new__(type(source))
            again = functools.partial(self.snapshot, method, sample)
            vars(copy).update(vars(source), _state=pinned, _take_snapshot=again)
            vars(copy).update(_writes=self._access.own.writes)
        return copy

    def refresh(self) -> None:
        """For a snapshot, take up what its own thread has changed, as a batch hook may."""
        if self._take_snapshot and self._writes != self._access.own.writes:
            self.__dict__ = vars(self._take_snapshot())

    # The state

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

    @property
    def device(self) -> jax.Device | None:
        """The one device that the user has put the weights on, if any."""
        if self._state is not None:
            return self._state.device
        is_on_one = isinstance(self.placement, OneDevice)
        return committed_to(self._info.known_weights()) if is_on_one else None

    def abstract_state(self, batch: Batch) -> TrainState:
        """The shapes of the state: of the live one, or of the one that this batch would build."""
        if self.built:
            with self.state.locked() as state:
                return shapes_of(state)
        key = jax.eval_shape(lambda: jax.random.PRNGKey(0))
        return shapes_of(jax.eval_shape(self.steps.init, key, shapes_of(batch)))

    def init(self, x: Any, y: Any) -> None:
        """Build from the first rows of the user's data."""
        spec = self.data_spec()
        data: Any = read(x, y, None, spec, whole=True)
        data = [data] if isinstance(data, Batch) and not is_regular(data) else data
        source = self.open(data, spec, may_reside=False, processes=1)
        if source.one_shot:
            raise ValueError(
                "init would use up the iterator's first batch. Pass one batch of arrays, or leave "
                "init out: fit, evaluate and predict build the model and lose no batch."
            )
        batch = source.sample
        with self.lock:
            self.build(batch)
            # A sample that only the losses read may be no input of the module at all.
            if self.sample is not None and self.losses_call_module(self.sample):
                self.sample = shapes_of(batch)
            self.keep_columns(spec.columns)

    def build(self, batch: Batch) -> None:
        """Make the state, unless there is one. One that was loaded without a sample must fit."""
        if self.sample is not None:
            return
        batch, key = batches.first_row(batch, self.processes), seed_key(self.seed)
        if not self.built:
            require_values(self.start.adapter)
            state, new = self._computed(self.steps.init, key, batch)
            self.adopt(state)
            self.state.claim(new)
        elif not self.losses_call_module(batch):
            loaded, needed = self.abstract_state(batch), jax.eval_shape(self.steps.init, key, batch)
            for field in ("params", "states"):
                require_fit(field, *(by_path(getattr(one, field)) for one in (loaded, needed)))
        self.sample = shapes_of(batch)

    def unbuild(self) -> None:
        self._state = self.sample = None

    def losses_call_module(self, batch: Batch) -> bool:
        """Whether the losses call the module themselves, so this batch need not be its input."""
        return losses_call_module(self.step_config.objective, batch)

    def adopt(self, state: TrainState, sample: Batch | None = None) -> None:
        """Make this the live state. With the first state, keep the shapes of its `sample`."""
        with self.lock:
            if self._state is None:
                self._state = StateStore(
                    state, self.placement, self.step_config.freeze, self._access
                )
                self.sample, self._by_method = sample, {}  # Those have built states of their own.
            elif self._state.set(state):
                self._forget()

    def compute(self, f: Callable[..., TrainState], *arguments: PyTree) -> TrainState:
        """Run a function that makes a state, so that each array is born where it belongs."""
        return self._computed(f, *arguments).state

    @contextlib.contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """After an error in this block, go back to the present configuration and state."""
        config, start, sample = self.config, self.start, self.sample
        assignments = self.assignments.copy()
        pinned = self.state.pin() if self.built else None
        try:
            yield
        except BaseException:
            with self.lock:
                self.config, self._state, self.sample = config, None, None
                self.configure(start)
                self.assignments = assignments
                if pinned is not None:
                    self.adopt(pinned.share(), sample)
            raise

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

    @cached_property
    def rate_paths(self) -> dict[str, str]:
        """Where the state holds each exposed learning rate, by log key."""
        optimizers = self.step_config.optimizers
        return find_rates(self.state.paths, optimizers.patterns if optimizers else [])

    def higher_is_better(self, key: str) -> bool | None:
        """For a log key. The entries of a dict that the host works out share its direction."""
        names = [key, key.removeprefix("val_")]
        names += [name.partition("/")[0] for name in names]
        return next((self.directions[name] for name in names if name in self.directions), None)

    def loaded(self, step: int) -> frozenset[str]:
        """The paths of the params that were loaded at this step."""
        at, paths = self.origin or (None, None)
        return paths if at == step and isinstance(paths, frozenset) else frozenset()

    def mean_weights(self) -> dict[str, np.ndarray]:
        if not any(path.startswith("mean_weights/") for path in self.state.paths):
            return {}  # To read the state would cut it from an ensemble's stack.
        with self.state.locked() as state:
            return jax.tree.map(np.array, state.mean_weights)

    def set_mean_weights(self, entries: Mapping[str, np.ndarray]) -> None:
        old = self.mean_weights() if entries else {}
        if any(not np.array_equal(old.get(key, ()), entry) for key, entry in entries.items()):
            with self.state.locked() as state:
                self.adopt(state.replace(mean_weights=self.placement.replicate({**old, **entries})))

    def expect(self, shapes: Mapping[str, jax.ShapeDtypeStruct]) -> None:
        """Get ready for a saved state, where the state has more than one possible form."""

    def has_lost_members(self) -> bool:
        """Whether any member of an ensemble has diverged while the others went on."""
        return False

    def _computed(self, f: Callable[..., TrainState], *arguments: PyTree) -> Computed:
        if not self.config.run_eagerly:
            return compute_in_place(f, arguments, self.placement)
        with self.placement.entered():
            return Computed(f(*jax.device_put(arguments)))

    def _follow_x64(self) -> None:
        with self.lock:
            if self.built and self.state.narrow():
                self._forget()

    def _make_room(self, batch: Batch) -> None:
        """Fit the accumulators to this batch's loss terms, unless they hold gradients already."""
        if "pending/batches" not in self.state.paths or self.waiting():
            return
        with self.state.locked() as state:
            names = list(jax.eval_shape(self.steps.with_accumulators, state, batch).pending.groups)
            if state.pending.groups.keys() != set(names):
                fitted = functools.partial(self.steps.with_accumulators, to=names)
                self.adopt(self.compute(fitted, state.replace(pending=update.empty())))

    # Data

    def data_spec(self, batch_size: int | None = None, predicting: bool = False) -> DataSpec:
        """How to read data for this model. New columns are kept only if `prepare` succeeds."""
        objective, preprocessed = self.step_config.objective, self.preprocess is not None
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
            losses_call_module=objective.calls_module and not predicting,
            predicting=predicting,
            batch_size=batch_size,
            fills=self.fills,
        )

    @property
    def fills(self) -> Fills:
        return Fills(self.config.pad, self._info.pad_token, self._ignore_label)

    def open(self, data: Any, spec: DataSpec, class_weight: Any = None, **given: Any) -> Source:
        """A source that suits the devices. `given` are fields of its `Options`."""
        self._follow_x64()
        known = self._output_shape, self.step_config.objective.wants_classes, self._check_classes
        by_class = None if class_weight is None else ClassWeights(class_weight, *known)
        options = Options(processes=self.processes.count, class_weight=by_class)._replace(**given)
        if not isinstance(self.placement, OneDevice):
            options = options._replace(may_reside=False)
        return open_source(data, spec, options)

    def keep_columns(self, columns: Columns) -> None:
        """Read data frames in this order of columns from now on."""
        self.columns = columns

    def keep_on_device(self, *sources: Source) -> None:
        """Keep each source on the device if it fits in half of the memory that the steps leave."""
        for source in sources:
            if (room := free_bytes()) is not None:
                needs = [program.traced.working_bytes for program in list(self._programs.values())]
                room = max(room - max(needs, default=0), 0) // 2
            source.reside(room)

    @cached_property
    def rows(self) -> Rows:
        """Where the rows of a batch go."""
        with self.state.locked() as state:
            return self.placement.rows(state.params, state.states)

    def _reads_features(self, batch: Batch) -> bool:
        """Whether a weight has the length of the batch's 1-D inputs, and no other length traces."""
        batch, length = shapes_of(batch), len(jax.tree.leaves(batch.x)[0])
        longer = jax.tree.map(lambda a: a.update(shape=[n + 1 for n in a.shape]), batch)
        # If the batch itself does not trace, the step will say why.
        with contextlib.suppress(Exception):
            params = jax.tree.leaves(self.abstract_state(batch).params)
            if any(length in weight.shape for weight in params):
                return self._traces(self.steps, batch) and not self._traces(
                    self.steps, batch, longer
                )
        return False

    def _traces(self, steps: Steps, built_on: Batch, batch: Batch | None = None) -> bool:
        """Whether these steps can predict for a batch, by default the one they are `built_on`."""
        try:
            jax.eval_shape(steps.predict, self.abstract_state(built_on), batch or built_on)
        except Exception:  # In whatever way it fails, these are inputs of another kind.
            return False
        return True

    def _output_shape(self, batch: Batch) -> tuple[int, ...] | None:
        inputs = _first_rows(batch)
        preds, _ = jax.eval_shape(self.steps.predict, self.abstract_state(inputs), inputs)
        return getattr(logits_or_all(preds), "shape", None)

    def _check_classes(self, shape: tuple[int, ...] | None, batch: Batch, keys: list[int]) -> None:
        if keys and "y" in self._kept(_first_rows(batch), True):
            data_checks.require_classes(
                self.step_config.objective, shape, np.asarray(batch.y), keys
            )

    def _kept(self, batch: Batch, training: bool) -> Collection[str]:
        """The fields of such a batch that reach the step as they are."""
        if self.preprocess is None:
            return Batch._fields
        return under(self.placement, self.preprocess.keeps, batch, training)

    @property
    def _ignore_label(self) -> int | None:
        ignored = self.step_config.objective.ignore_label
        return self._info.ignore_label if ignored is None else ignored

    def _weigh(self, source: Source, training: bool) -> None:
        """Check that some of the data counts, and tell training what is known of its weights."""
        batch, ignored = source.sample, self._ignore_label
        is_plain = batch.sample_weight is None and ignored is None
        kept = Batch._fields if is_plain else self._kept(batch, training)
        means = data_checks.mean_weights(source, ignored if "y" in kept else None, self.processes)
        if not training:
            return
        entries = self.mean_weights()
        keys = entries.keys() | by_path(batch.sample_weight, "sample_weight").keys()
        if not source.is_from_user:
            # A loop over `train_on_batch` is one stream, whose mean goes on from call to call.
            keys -= {key for key, entry in entries.items() if not is_known(entry)}
        means = means if "sample_weight" in kept else {}
        self.set_mean_weights({key: start_mean_weights(means.get(key)) for key in keys})

    # Programs

    def prepare(self, kind: type[P], source: Source, spec: DataSpec, samples: bool = False) -> P:
        """Build if need be, trace the step, and check the data, all before anything changes.

        `samples` says that the caller wants random predictions, so dropout is not refused.
        """
        batch = source.sample
        # Bad data must not decide the shapes of the weights.
        with self.lock, contextlib.nullcontext() if self.built else self.undone_on_error():
            self._require_other_input(batch)
            if spec.fills.apply_to(batch.x) or source.lengths():
                source.padder = Padder(self, kind, source)
                self.build(source.sample)
                source.padder.check()
            self.get_ready(kind, batch := source.sample)
            if kind is not PredictProgram:
                self._weigh(source, training=kind is TrainProgram)
            program = self.first_program(kind, source)
            for block in source.at_hand() if self._info.index_limits else ():
                self.check_indices(block.data.x, kind)
            self.check_indices(batch.x, kind)
            if not isinstance(program, PredictProgram):
                self._check_scoring(program, source)
            self._precision_checks.check(program, self.state, batch)
            self._mode_checks.check(program, self.steps, self.state, samples)
            self.keep_columns(spec.columns)
        return program

    def get_ready(self, kind: type[P], batch: Batch) -> None:
        """Build if need be, and give the state the structure that this kind of program takes."""
        self._follow_x64()
        self.build(batch)
        if (released := self.start.released()) is not self.start:
            self.configure(released)
        if kind is TrainProgram and self.processes.count == 1:
            self._make_room(shapes_of(batch))

    def first_program(self, kind: type[P], source: Source) -> P:
        """The program for the first batch of a source."""
        batch, processes = source.sample, self.processes.count
        rows = count_rows(batch) * processes if processes > 1 else None
        return self._program(kind, batch, 0, rows, lambda: batch)

    def program(self, kind: type[P], block: Block) -> P:
        if block.parts:
            return cast(P, self.parts_program(block.parts[0]))
        stacked, rows = (1, None) if block.picks is None else (0, block.rows)
        return self._program(kind, block.data, stacked, rows, lambda: block.batch(0))

    def parts_program(self, part: Batch) -> PartsProgram:
        """The program that trains on parts like this one, of any rows and lengths."""
        leaves, structure = jax.tree.flatten(part)
        key = PartsProgram, has_x64(), structure, *((a.ndim, a.dtype) for a in leaves)
        with self.lock:
            if (program := self._programs.get(key)) is None:
                program = self._new_program(PartsProgram, shapes_of(part), lambda: part)
                self._programs[key] = program
        return program

    def findings(self, kind: type, batch: Batch) -> Findings:
        """What trials of padding have shown of this kind of step, for batches with these parts."""
        return self._findings[kind, *by_path(batch)]

    def known_program(self, x: Array) -> PredictProgram | None:
        """The program that predicts for one array like this, if it has been traced."""
        return self._programs.get((PredictProgram, has_x64(), _ONE_ARRAY, (x.shape, x.dtype)))

    def abstract_program(self, batch: Batch) -> TrainProgram:
        """The training program for a batch of these shapes, with nothing built or changed."""
        state = self.abstract_state(batch)
        if state.pending is not None:
            state = jax.eval_shape(self.steps.with_accumulators, state, batch)
        inputs = Inputs(state, batch, fixed=fixed_in_new_state(self.step_config.freeze, state))
        return TrainProgram(self.steps, self.settings._replace(eager=False), inputs)

    def check_indices(self, x: PyTree, kind: type) -> None:
        """Raise if an input, of one batch or of a block, points past the end of an embedding."""
        is_input = kind is PredictProgram or not self.step_config.objective.calls_module
        if (limits := self._info.index_limits) and is_input and self.preprocess is None:
            data_checks.check_indices(limits, self.steps.adapter.input_signature(), x)

    def label_checks(self, program: TrainProgram | TestProgram) -> LabelChecks:
        if program not in self._label_checks:
            self._label_checks[program] = LabelChecks(program, self.preprocess, self.settings)
        return self._label_checks[program]

    @cached_property
    def _flush(self) -> Donating:
        inputs = Inputs(self.abstract_state(Batch(None)), Batch(None), fixed=self.state.fixed)
        return flush_program(self.steps, self.settings, inputs)

    def _program(
        self,
        kind: type[P],
        data: Batch,
        stacked: int,
        rows: int | None,
        example: Callable[[], Batch],
    ) -> P:
        """The program for batches like `data` less `stacked` leading axes, with `rows` if given."""
        leaves, structure = jax.tree.flatten(data)
        first, rest = ((), stacked) if rows is None else ((rows,), stacked + 1)
        shapes = [(first + leaf.shape[rest:], leaf.dtype) for leaf in leaves]
        key = (kind, has_x64(), structure, *shapes)
        with self.lock:
            if (program := self._programs.get(key)) is None:
                batch = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*s) for s in shapes])
                program = self._new_program(kind, batch, example)
                self._programs[key] = program
                if program.traced.jaxpr is not None:
                    self._warn_of_many_shapes(kind, batch)
        return program

    def _new_program(self, kind: type[P], batch: Batch, example: Callable[[], Batch]) -> P:
        """Trace a step for these shapes. An eager one is rehearsed on `example()`."""

        def rehearse(step: Callable[..., PyTree]) -> PyTree:
            return self.state.call(step, jax.device_put(example()), 0)

        if skipped := self.start.adapter._info().skipped(kind.name):
            refuse(
                "skipped_override",
                self.step_config.allow,
                f"Only Keras's own loop calls {listing(skipped)}, so the standard one would run "
                "in its place. Move a loss into compute_loss, a metric into compute_metrics, and "
                "anything else into a subclass of adapters.Trainer.",
            )
        if issubclass(kind, TrainProgram):
            self._make_room(batch)
        state, has_members = self.abstract_state(batch), bool(self.member_labels)
        inputs = Inputs(state, batch, rehearse, self.state.fixed, has_members)
        program = kind(self.steps, self.settings, inputs)
        # Only a trace shows the weights that a loss or `preprocess` makes.
        sources = program.report.weight_sources if isinstance(program, TrainProgram) else ()
        if sources and (unseen := set(sources) - self.mean_weights().keys()):
            self.set_mean_weights(dict.fromkeys(unseen, start_mean_weights()))
            return self._new_program(kind, batch, example)
        return program

    def _check_scoring(self, program: TrainProgram | TestProgram, source: Source) -> None:
        """Check that the labels and the predictions suit the losses and metrics."""
        if isinstance(program, TrainProgram):
            data_checks.require_weights_read(program, self.step_config.allow)
        self.label_checks(program).before(source)
        if self.processes.count == 1 and not self._predictions_checked:
            data_checks.check_predictions(program, self.settings, self.state, source.sample)
            self._predictions_checked = True
        for key, index, _ in program.report.keys:
            self.directions[key] = program.report.sums[index].direction(key)

    def _require_other_input(self, batch: Batch) -> None:
        """Refuse to skip `preprocess` for inputs that the forward pass would send through it."""
        if self._forward is None or "other_preprocess" in self.step_config.allow:
            return
        (steps, preprocess), inputs = self._forward, Batch(batch.x)
        if self._traces(steps, batch, inputs) and preprocess.fingerprint(inputs) is not None:
            name = self.start.adapter._get_calling().method
            refuse(
                "other_preprocess",
                self.step_config.allow,
                f"predict(method={name!r}) skips preprocess, but x could be an input of the model, "
                "which needs it. If it is, apply preprocess to x yourself, and then allow this.",
            )

    def _warn_of_many_shapes(self, kind: type[P], batch: Batch) -> None:
        count = sum(key[0] is kind for key in self._programs)
        is_padded = any(one.tried and not one.reads_padding for one in self._findings.values())
        if count > _MANY_SHAPES and not is_padded and "shapes" not in self._warned_of:
            self._warned_of.add("shapes")
            warn(
                f"This model has compiled {count} versions of one step, because JAX compiles anew "
                f"for each batch shape; the latest is {jax.tree.map(np.shape, batch.x)}. Rows add "
                "at most batch_size shapes, but other axes have no bound. To compile less, pass "
                "Model(..., pad=0) or pad sequences to a few lengths, and keep batch_size fixed."
            )


def _first_rows(batch: Batch) -> Batch:
    """The shapes of a few inputs and labels, as a step would get them."""
    few = take(batch, slice(2)) if is_regular(batch) else batch
    return shapes_of(narrow(Batch(few.x, few.y)))
