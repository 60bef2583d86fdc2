"""`Trainer`: the public front of the standard steps."""

import contextlib
import contextvars
import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from adapters._core.batch import Batch, as_batch, count_rows
from adapters._core.compat import get_opaque_trace_state
from adapters._core.contract import Adapter
from adapters._core.errors import Allow, allowed, check_choice, check_count
from adapters._core.paths import by_path
from adapters._core.registry import adapt, adapt_with
from adapters._core.trees import Params, Preds, PyTree, States, all_finite, select, widen
from adapters._core.wrapper import with_calling
from adapters._scoring.weighting import SUM_OF_MEANS, BatchSums, weigh_unlabelled
from adapters._step import guard, update
from adapters._step import update as averaging
from adapters._step.forward import require_values
from adapters._step.objective import Objective, WeightedLosses, start_mean_weights
from adapters._step.optax_special_cases import LossAt
from adapters._step.optimizers import Optimizers
from adapters._step.preprocess import Preprocess, Preprocessed
from adapters._step.report import SKIPPED, LogValue, Report, Scored
from adapters._step.state import TrainState
from adapters._step.steps import StandardSteps, Steps
from adapters._step.trainable import Freeze, FreezeSpec, merge
from adapters._step.update import StepConfig
from adapters._wrappers.precision import CHOICES, HalfPrecision
from adapters._wrappers.remat import Remat

# What the standard steps reported while a subclass's step called them.
#
# `super().train_step` gives a subclass plain arrays, so the sums behind them come this way.


@dataclasses.dataclass
class Record:
    """The `reports` of the standard steps, and the `states` that each call of the module left.

    Both leave out what was made under a JAX transform, whose arrays must not escape from it.
    """

    reports: list[Report] = dataclasses.field(default_factory=list)
    states: list[States] = dataclasses.field(default_factory=list)
    scored: tuple[Scored, ...] = ()
    weight_sources: tuple[str, ...] = ()
    trained: bool = False
    trace: object = dataclasses.field(default_factory=get_opaque_trace_state)


_open: contextvars.ContextVar[Record | None] = contextvars.ContextVar("record", default=None)


@contextlib.contextmanager
def recording() -> Iterator[Record]:
    token = _open.set(record := Record())
    try:
        yield record
    finally:
        _open.reset(token)


def note(report: Report) -> None:
    """Add a report to the open record, if there is one."""
    if (record := _open.get()) is None:
        return
    record.scored = tuple(dict.fromkeys(record.scored + report.scored))
    record.weight_sources += report.weight_sources
    record.trained |= report.finite is not None
    if record.trace == get_opaque_trace_state():
        record.reports.append(report)
        record.states.append(report.states)


def note_states(states: States) -> None:
    """Add what a prediction left to the open record, if there is one."""
    if (record := _open.get()) is not None and record.trace == get_opaque_trace_state():
        record.states.append(states)


Logs = dict[str, jax.Array]

# An overridden `apply_gradients(state, grads)` has no argument that could take this to `super()`.
_loss_at: contextvars.ContextVar[LossAt] = contextvars.ContextVar("loss_at")


class Trainer:
    """Pure training, test and prediction steps, to call from your own loop or to subclass.

    The steps work under `jax.jit` and `jax.lax.scan`. Given as `Model(..., trainer=MyTrainer)`,
    a subclass keeps `fit`, logs, callbacks, fusing, sharding and resuming.

    Args:
        adapter: An adapter, or any module that `adapt` takes.
        loss: A name, a function or a `Loss`, or a list or dict of them.
        metrics: A name, a function or a `Metric`, or a list or dict of them.
        optimizer: An Optax or Keras optimizer, a name such as "adam", or a dict of them by path
            pattern; the first match wins.
        freeze: Globs, or a predicate on paths, for weights that do not train.
        ema: The decay of a moving average of the params, or a function of the step.
        use_ema: Whether testing and prediction use that average.
        accumulate_steps: How many batches make one update.
        precision: "bfloat16" or "float16" to run products in 16 bits; weights stay as they are.
        remat: True or a `jax.checkpoint_policies` policy, to recompute activations.
        on_nonfinite: "raise" or "skip". Either way, a step whose loss, gradient or new state is
            not finite changes no weight. "skip" then moves on to the next step.
        allow: The name of a refusal to lift, or several. Its message gives the name.

    Attributes:
        adapter: The module's adapter, under `precision` and `remat`. A chain's has `stages`.
    """

    def __init__(
        self,
        adapter: Any,
        loss: Any = None,
        metrics: Any = None,
        optimizer: Any = None,
        *,
        freeze: FreezeSpec = None,
        ema: averaging.Decay = None,
        use_ema: bool = True,
        accumulate_steps: int = 1,
        precision: str | None = None,
        remat: Any = False,
        on_nonfinite: str = "raise",
        allow: Allow = (),
    ) -> None:
        check_choice("precision", precision, CHOICES)
        check_choice("on_nonfinite", on_nonfinite, ("raise", "skip"))
        averaging.check(ema)
        allow = allowed(allow)
        objective = Objective(loss, metrics, allow)
        lent = objective.calls_module and not isinstance(adapter, Adapter)
        self.adapter: Any = adapt_with(adapter, for_losses=True) if lent else adapt(adapter)
        frozen = Freeze(freeze, self.adapter)
        if freeze is not None:
            self.adapter = with_calling(
                self.adapter, frozen=frozen.selects, held=frozen.selects_state
            )
        self.adapter._get_calling().seen.lost.clear()  # Other losses may have left these.
        if allow:
            self.adapter = with_calling(self.adapter, allow=allow)
        if precision not in (None, "float32"):
            self.adapter = HalfPrecision(self.adapter, str(precision))
        if remat is not False and remat is not None:
            self.adapter = Remat(self.adapter, remat)
        optimizers = None if optimizer is None else Optimizers(optimizer)
        foreign = optimizers.foreign.values() if optimizers else ()
        self._recipe = StepConfig(
            objective=objective,
            optimizers=optimizers,
            freeze=frozen,
            ema=ema,
            use_ema=use_ema,
            accumulate_steps=check_count("accumulate_steps", accumulate_steps),
            scales_loss=precision == "float16" or any(one.scales_loss for one in foreign),
            skips=on_nonfinite == "skip",
            allow=allow,
        )

    def init(self, rng: jax.Array, batch: Any) -> TrainState:
        """Return the first state.

        Args:
            rng: The key from which the weights and all later randomness follow.
            batch: A `Batch`, a tuple `(x, y)` or `(x, y, sample_weight)`, or `x` alone.
        """
        require_values(self.adapter)
        steps, batch = standard_steps(self), as_batch(batch)
        state = steps.init(rng, batch)
        # This state may go on to a trainer that freezes less.
        state = state.replace(ema_params=widen(state.ema_params))
        sources = by_path(batch.sample_weight, "sample_weight")
        state = state.replace(mean_weights={path: start_mean_weights() for path in sources} or None)
        # A batch that is only fit for predicting cannot show the loss terms to accumulate.
        if state.pending is None or (batch.y is None and self._recipe.objective.needs_labels):
            return state
        return steps.fitted(state, batch)

    def train_step(self, state: TrainState, batch: Any) -> tuple[TrainState, Logs]:
        """Learn from one batch, and return the new state and this batch's logs.

        Args:
            state: The state before the step.
            batch: A `Batch`, or a tuple `(x, y)` or `(x, y, sample_weight)`.
        """
        state, report = standard_steps(self).train(state, as_batch(batch))
        return state, _logs(report)

    def test_step(self, state: TrainState, batch: Any) -> Logs:
        """Return one batch's logs, in inference mode.

        Args:
            state: The state to evaluate.
            batch: A `Batch`, or a tuple `(x, y)` or `(x, y, sample_weight)`.
        """
        return _logs(standard_steps(self).test(state, as_batch(batch)))

    def predict_step(self, state: TrainState, batch: Any) -> Preds:
        """Return one batch's predictions, in inference mode.

        Args:
            state: The state to predict with.
            batch: A `Batch`, or `x` alone. Wrap a tuple of inputs: `Batch((a, b))`.
        """
        preds, states = standard_steps(self).predict(state, as_batch(batch)._replace(y=None))
        note_states(states)
        return preds

    def apply_gradients(self, state: TrainState, grads: Params) -> TrainState:
        """Return the state after the optimizers' update; for a subclass to call or override.

        Frozen weights stay put. The step is counted and the average moved afterwards.

        Args:
            state: The state to update.
            grads: Gradients in the structure of `state.params`, or of some of its keys, such as
                `{"generator": ...}`. Only the optimizers of those parts take a step.
        """
        return update.optimize(self.adapter, self._recipe, state, grads, _loss_at.get(LossAt()))

    def flush(self, state: TrainState) -> TrainState:
        """Return the state after an update from any accumulated batches, as at an epoch's end.

        Args:
            state: A state that may hold fewer than `accumulate_steps` batches.
        """
        return standard_steps(self).flush(state)


def standard_steps(trainer: Trainer) -> StandardSteps:
    """The steps behind a trainer's methods, which call its `apply_gradients` if it has its own."""
    recipe = trainer._recipe  # noqa: SLF001
    if not overrides(trainer, "apply_gradients"):
        return StandardSteps(trainer.adapter, recipe)
    return StandardSteps(trainer.adapter, recipe, functools.partial(_optimize, trainer, recipe))


def overrides(trainer: Trainer, method: str) -> bool:
    return getattr(getattr(trainer, method), "__func__", None) is not getattr(Trainer, method)


def _optimize(
    trainer: Trainer, recipe: StepConfig, state: TrainState, grads: Params, loss: LossAt
) -> TrainState:
    """Call an overridden `apply_gradients`, with a gradient of 0 for each frozen weight."""
    zeros = jax.tree.map(lambda p: jnp.zeros_like(p, jnp.result_type(p, float)), state.params)
    token = _loss_at.set(loss)
    try:
        new = trainer.apply_gradients(state, merge(zeros, grads))
    finally:
        _loss_at.reset(token)
    new = update.accept(recipe, f"{type(trainer).__name__}.apply_gradients", state, new)
    return new.replace(step=state.step)  # The standard step counts, even if the subclass did.


def _logs(report: Report) -> Logs:
    note(report)
    logs = {key: figure.value for key, figure in report.figures().items()}
    if report.applied is not None:
        logs[SKIPPED] = (~report.applied).astype(jnp.float32)
    return logs


def make_steps(
    trainer_class: Callable[..., Trainer],
    adapter: Adapter,
    preprocess: Preprocess | None,
    inherited: Collection[str],
    **options: Any,
) -> Steps:
    """The steps for the options of a `Model`. A subclass's constructor takes only `options`."""
    options = adapter._info().read(options, inherited)
    weights = options.pop("loss_weights")
    if weights is not None or ("loss" in inherited and options["loss"] is not None):
        options["loss"] = WeightedLosses(options["loss"], weights, "loss" in inherited)
    if not options.get("allow"):  # A subclass may spell out its options, and not know this one.
        options.pop("allow", None)
    trainer = trainer_class(adapter, **options)
    steps: Steps = standard_steps(trainer) if type(trainer) is Trainer else CustomSteps(trainer)
    return steps if preprocess is None else Preprocessed(steps, preprocess)


class CustomSteps:
    """Judges a subclass's result by its values, which are the same after `jit` or `tree.map`."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._standard = trainer, standard_steps(trainer)
        self.adapter, self.recipe = self._standard.adapter, self._standard.recipe
        self._calls_standard = False

    def init(self, rng: jax.Array, batch: Batch) -> TrainState:
        own = overrides(self._trainer, "init")
        return (self._trainer if own else self._standard).init(rng, batch)

    def start(self, rng: jax.Array, params: Params, states: States) -> TrainState:
        return self._standard.start(rng, params, states)

    def restart(self, state: TrainState) -> TrainState:
        return self._standard.restart(state)

    def fitted(self, state: TrainState, to: Batch | list[str]) -> TrainState:
        # With an init and a loss of its own, it may never give the module a batch as it comes.
        apart = overrides(self._trainer, "init") and not self.recipe.objective.loss_names
        return state if apart and isinstance(to, Batch) else self._standard.fitted(state, to)

    def train(self, state: TrainState, batch: Batch) -> tuple[TrainState, Report]:
        if not overrides(self._trainer, "train_step"):
            return self._standard.train(state, batch)
        with recording() as record:
            result = self._trainer.train_step(state, batch)
        self._calls_standard |= record.trained  # A step under its own jit is traced only once.
        new, logs = self._checked(state, result)
        skipped = logs.pop(SKIPPED, 0)
        losses = [value for key, value in logs.items() if _is_loss(key)] or list(logs.values())
        finite = all_finite(losses)
        guarded = [value for r in record.reports if r.finite is not None for value in r.values]
        is_guarded = all(any(loss is value for value in guarded) for loss in losses)
        finite &= jnp.array([r.finite for r in record.reports if r.finite is not None], bool).all()
        if not is_guarded:
            finite &= guard.result_is_finite(self.recipe, new, state)
        if state.pending is None:  # Accumulating is left to the standard step, which counts.
            new = self._count_and_average(state, new, finite)
        if not is_guarded:
            new = select(finite, new, self._standard.close_batch(state, finite, finite))
        applied = finite & (skipped == 0) if self.recipe.checks_gradients else None
        report = _report(logs, batch, record)
        return new, dataclasses.replace(
            report, finite=finite, applied=applied, weight_sources=record.weight_sources
        )

    def test(self, state: TrainState, batch: Batch) -> Report:
        with recording() as record:
            logs = self._trainer.test_step(state, batch)
        return _report(logs, batch, record)

    def predict(self, state: TrainState, batch: Batch) -> tuple[Preds, States]:
        if not overrides(self._trainer, "predict_step"):
            return self._standard.predict(state, batch)
        with recording() as record:
            preds = self._trainer.predict_step(state, batch._replace(y=None))
        return preds, record.states[-1] if record.states else None

    def flush(self, state: TrainState) -> TrainState:
        return self._trainer.flush(state)

    def _checked(self, old: TrainState, result: object) -> tuple[TrainState, Logs]:
        method = f"{type(self._trainer).__name__}.train_step"
        match result:
            case tuple((TrainState() as new, Mapping() as logs)):
                new = update.accept(self.recipe, method, old, new)
            case _:
                raise TypeError(f"{method} must return (state, logs): a TrainState and a dict.")
        needs = {"accumulate_steps": old.pending, "precision='float16'": old.loss_scale}
        for option, part in needs.items():
            if part is not None and not self._calls_standard:
                raise ValueError(
                    f"{option} needs the standard step, which {method} does not call. "
                    "Call super().train_step, or leave that option out."
                )
        return new, dict(logs)

    def _count_and_average(self, old: TrainState, new: TrainState, finite: jax.Array) -> TrainState:
        counted = new.step != old.step
        if new.ema_params is not None:
            # The standard step leaves the average alone on purpose when it skips a batch.
            averaged = _differ(new.ema_params, old.ema_params) | (counted & self._calls_standard)
            moved = update.average(self.adapter, self.recipe, new, old.step)
            new = select(finite & ~averaged, moved, new)
        return new.replace(step=new.step + (finite & ~counted).astype(new.step.dtype))


def _report(logs: Logs, batch: Batch, record: Record) -> Report:
    """An array from a standard step keeps its exact sums. Any other is averaged over the rows."""
    known = [figure for report in record.reports for figure in report.figures().values()]

    def figure(key: str, value: jax.Array) -> LogValue:
        if exact := next((figure for figure in known if figure.value is value), None):
            return exact
        rows, weights = count_rows(batch), batch.sample_weight
        term = weigh_unlabelled(repr(key), value, rows, weights, differentiated=False)
        return LogValue(
            term.mean(), BatchSums([term], SUM_OF_MEANS, False if _is_loss(key) else None)
        )

    preds = record.reports[-1].preds if record.reports else None
    states = record.states[-1] if record.states else None
    figures = {key: figure(key, value) for key, value in logs.items()}
    return Report.of(figures, preds, states, record.scored)


def _is_loss(key: str) -> bool:
    """Whether a word of the key names a loss, as in `d_loss` and `logloss`."""
    words = set(re.findall("[a-z]+", key)) - {"gloss", "floss"}
    return any(word.endswith(("loss", "losses")) for word in words)


def _differ(a: PyTree, b: PyTree) -> jax.Array:
    same = jax.tree.map(lambda x, y: jnp.array_equal(x, y, equal_nan=True), a, b)
    return ~jnp.array(jax.tree.leaves(same), bool).all()
