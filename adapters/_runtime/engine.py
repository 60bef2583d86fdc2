"""A trainer with its live state: builds it, places it, and keeps the steps compiled for it."""

import functools
from typing import Any, TypeVar

import jax
import numpy as np

from adapters._core.batch import Batch, input_names
from adapters._core.errors import warn
from adapters._core.paths import by_path, replace_by_path
from adapters._core.trees import all_finite, is_float, shapes_of
from adapters._data.arrays import take
from adapters._data.convert import Layout, narrow
from adapters._data.source import Source
from adapters._runtime import data_checks as checks
from adapters._runtime import global_batches as together
from adapters._runtime import initialize as once
from adapters._runtime.live_state import Holder
from adapters._runtime.placement import put
from adapters._runtime.programs import TrainStep
from adapters._runtime.traced import Settings, Step, TestStep
from adapters._step import accumulate, learning_rate
from adapters._step.state import TrainState
from adapters._step.trainer import Trainer

S = TypeVar("S", bound=Step)

_MANY_SHAPES = 16
_each_finite = jax.jit(lambda arrays: [all_finite(array) for array in arrays])


class Engine:
    """What a `Model` delegates to."""

    array_types: tuple[type, ...] = (np.ndarray,)

    def __init__(
        self, trainer: Trainer, settings: Settings, seed: int, patterns: list[str]
    ) -> None:
        self.seed = seed
        self.sample: Batch | None = None
        """The shapes of the batch that the state was built from."""
        self.columns: dict[str, list[str]] = {}
        self.directions: dict[str, bool | None] = {}
        """For each log key seen so far, whether higher is better."""
        self.born_infinite: set[str] = set()
        """Params that were not finite from the start, such as an attention mask."""
        self._patterns = patterns
        self._flush: Any = None
        self._rates: dict[str, str] | None = None
        self._holder: Holder | None = None
        self._predictions_checked = self._shapes_warned = False
        self.configure(trainer, settings)

    def configure(self, trainer: Trainer, settings: Settings) -> None:
        """Use these from now on."""
        self.trainer, self.settings = trainer, settings
        self._input_names = input_names(trainer.adapter.input_signature())
        self._forget()

    @property
    def built(self) -> bool:
        """Whether there is a state."""
        return self._holder is not None

    @property
    def holder(self) -> Holder:
        """The state."""
        return self._holder or self.require_built()

    def require_built(self) -> Holder:
        """Raise, naming the fix, unless there is a state."""
        if self._holder is None:
            raise RuntimeError(
                "The model has no weights yet, because it has seen no data. "
                "Call model.init(x), fit or load first."
            )
        return self._holder

    def shuffle_seed(self) -> list[int]:
        """The seed as the state holds it, so that a loaded model shuffles like the saved one."""
        return self.holder.number("rng")

    def layout(self) -> Layout:
        """What the data needs to know. Its columns count only once `prepare` has succeeded."""
        rank = getattr(self.sample and self.sample.x, "ndim", None)
        keys = self.trainer._objective.keys
        return Layout(*self._input_names, keys, rank, dict(self.columns))

    def abstract_state(self, batch: Batch) -> TrainState:
        """The shapes of the state: of the live one, or of the one that this batch would build."""
        if self._holder is not None:
            with self._holder.lock:
                return shapes_of(self._holder.view())
        key = jax.eval_shape(lambda: jax.random.PRNGKey(0))
        return shapes_of(jax.eval_shape(self.trainer.init, key, shapes_of(batch)))

    def build(self, batch: Batch) -> None:
        """Make the state, unless there is one."""
        if self._holder is not None:
            return
        if self.several_processes:
            batch = together.first_row(batch)
        key = np.asarray(jax.random.PRNGKey(self.seed))
        self.adopt(self.compute(self.trainer.init, key, batch), shapes_of(batch))

    def adopt(self, state: TrainState, sample: Batch | None = None) -> None:
        """Make this the state, placing any array that is not yet where it belongs."""
        if self.settings.placement is not None:
            state = jax.tree.map(put, state, self.settings.placement.of_state(state))
        else:
            state = jax.tree.map(jax.numpy.asarray, state)
        if self._holder is None:
            self._holder, self.sample = Holder(state), sample
            self.born_infinite = self._nonfinite_params()
            self.array_types = np.ndarray, type(state.step)
        else:
            before = self._holder.structure, shapes_of(self._holder.leaves)
            self._holder.set(state)
            if before == (self._holder.structure, shapes_of(self._holder.leaves)):
                return
        self._forget()

    def compute(self, f: Any, *arguments: Any) -> TrainState:
        """Run a function that makes a state, so that each array is born where it belongs."""
        if self.settings.eager:
            return f(*jax.device_put(arguments))
        return once.run(f, arguments, self.settings.placement)

    @property
    def several_processes(self) -> bool:
        """Whether steps are taken together with other processes."""
        return self.settings.placement is not None and jax.process_count() > 1

    def step(self, kind: type[S], batch: Batch, leading: int = 0, rows: int | None = None) -> S:
        """The step for batches like this one, or for a block whose arrays have `leading` axes."""
        leaves, structure = jax.tree.flatten(batch)
        first = () if rows is None else (rows,)
        key = (kind, structure, *((first + leaf.shape[leading:], leaf.dtype) for leaf in leaves))
        if key not in self._steps:
            shapes = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*s) for s in key[2:]])
            self._steps[key] = self._trace(kind, shapes)
        return self._steps[key]

    def prepare(self, kind: type[S], source: Source, layout: Layout) -> S:
        """Build if need be, trace the step, and check the data, all before anything changes."""
        batch = source.sample = source.first()
        fresh = not self.built
        try:
            self.build(batch)
            rows = len(jax.tree.leaves(batch)[0])
            shared = jax.process_count() if self.several_processes else 1
            step = self.step(kind, batch, 1, rows * shared)
            step.rehearse(self.holder, batch)
            if isinstance(step, TestStep):
                source.check_with(functools.partial(checks.check_labels, step.shapes.scored))
                self._get_to_know(step, batch)
        except Exception:
            if fresh:  # Bad data must not decide the shapes of the weights.
                self._holder = self.sample = None
                self._forget()
            raise
        self.columns = layout.columns
        return step

    def abstract_train_step(self, batch: Batch) -> TrainStep:
        """The training step for a batch of these shapes, with nothing built or changed."""
        trainer, state = self.trainer, self.abstract_state(batch)
        if state.pending is not None:
            room = functools.partial(trainer._with_room, names=trainer._groups_for(state, batch))
            state = jax.eval_shape(room, state)
        return TrainStep(trainer, self.settings._replace(eager=False), state, batch)

    def flush(self) -> None:
        """Update from the batches that are left over from accumulating."""
        holder = self.holder
        if "pending/batches" in holder.index and holder.number("pending/batches"):
            with holder.lock:
                if self._flush is None:
                    self._flush = self._flusher()
                holder.set(self._flush(holder.view()))

    def params_are_finite(self) -> bool:
        """Whether training has put no NaN or infinity in the weights."""
        return self._nonfinite_params() <= self.born_infinite

    def output_rank(self, batch: Batch) -> int | None:
        """How many axes the module's output has for this batch, if it is one array."""
        inputs = Batch(shapes_of(narrow(take(Batch(batch.x), slice(2)))).x)
        preds = jax.eval_shape(self.trainer.predict_step, self.abstract_state(inputs), inputs)
        return getattr(preds, "ndim", None)

    def learning_rates(self) -> dict[str, float]:
        """The exposed learning rates, by log key."""
        if self._rates is None:
            self._rates = learning_rate.find(self.holder.index, self._patterns)
        return {key: self.holder.number(path) for key, path in self._rates.items()}

    def set_learning_rate(self, value: Any) -> None:
        """Change the exposed learning rates."""
        holder = self.holder
        rates = learning_rate.find(holder.index, self._patterns)
        with holder.lock:
            state, changes = holder.view(), learning_rate.changes(rates, holder.index, value)
            old = by_path(state)
            new = {path: np.asarray(rate, old[path].dtype) for path, rate in changes.items()}
            self.adopt(replace_by_path(state, new))

    def _nonfinite_params(self) -> set[str]:
        holder = self.holder
        with holder.lock:
            paths = [path for path in holder.index if path.partition("/")[0] == "params"]
            params = [holder.leaves[holder.index[path]] for path in paths]
            if self.settings.placement is None and jax.default_backend() == "cpu":
                finite = [not is_float(a) or np.isfinite(a).all() for a in params]  # No compiling.
            else:
                finite = jax.device_get(_each_finite(params))
        return {path for path, sound in zip(paths, finite, strict=True) if not sound}

    def _forget(self) -> None:
        self._steps: dict[Any, Any] = {}
        self._flush = self._rates = None
        self.direct: dict[Any, Any] = {}
        """Compiled predictions for one small array, by its shape and dtype."""

    def _flusher(self) -> Any:
        if self.settings.eager:
            return jax.disable_jit()(self.trainer.flush)
        placement = self.settings.placement
        shardings = placement and placement.of_state(self.holder.view())
        return jax.jit(self.trainer.flush, out_shardings=shardings)

    def _trace(self, kind: type[S], batch: Batch) -> S:
        if kind is TrainStep and "pending/batches" in self.holder.index:
            self._make_room(batch)
        step = kind(self.trainer, self.settings, self.abstract_state(batch), batch)
        count = 1 + sum(key[0] is kind for key in self._steps)
        if count > _MANY_SHAPES and not (self._shapes_warned or self.settings.eager):
            self._shapes_warned = True
            warn(
                f"This model has compiled {count} versions of one step, because JAX compiles anew "
                f"for each batch shape; the latest is {jax.tree.map(np.shape, batch.x)}. Rows add "
                "at most batch_size shapes, but other axes have no bound. To compile less, pad "
                "sequences to a few fixed lengths, and keep batch_size small and fixed."
            )
        return step

    def _make_room(self, batch: Batch) -> None:
        """Fit the sums of gradients to the loss terms of such a batch, if none are in use."""
        holder = self.holder
        if holder.number("pending/batches") or not _runs_standard_step(self.trainer):
            return
        state = holder.view()
        names = self.trainer._groups_for(shapes_of(state), batch)
        if set(names) != state.pending.groups.keys():
            room = functools.partial(self.trainer._with_room, names=names)
            self.adopt(self.compute(room, state.replace(pending=accumulate.empty())))

    def _get_to_know(self, step: TestStep, batch: Batch) -> None:
        added = step.shapes.contribution
        for key, reading, _ in added.keys:
            self.directions[key] = added.readings[reading].metric.higher_is_better
        if not (self._predictions_checked or self.several_processes):
            leaves, number = self.holder.leaves, np.int32(0)

            def preds(leaves: Any, batch: Batch) -> Any:
                return step.call(leaves, batch, number).preds

            forward = preds if self.settings.eager else jax.jit(preds)
            checks.check_predictions(step, lambda: forward(leaves, batch))
            self._predictions_checked = True


def _runs_standard_step(trainer: Trainer) -> bool:
    return type(trainer).train_step is Trainer.train_step or bool(trainer._objective.loss_names)
