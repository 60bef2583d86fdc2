"""The `Steps` of a `Trainer` subclass: its own methods, and whatever they leave undone."""

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from adapters._core.batch import Batch, count_rows
from adapters._core.contract import Adapter, declared_by
from adapters._core.trees import Params, Preds, PyTree, States, all_finite, select
from adapters._scoring.readings import SUM_OF_MEANS, Reading
from adapters._scoring.weighting import weigh_unlabelled
from adapters._step import guard, update
from adapters._step.loss_weights import WeightedLosses
from adapters._step.preprocess import Preprocess, Preprocessed
from adapters._step.recording import Record, recording
from adapters._step.report import SKIPPED, Figure, Report
from adapters._step.state import TrainState
from adapters._step.steps import Steps
from adapters._step.trainer import Logs, Trainer, overrides, standard_steps


def make_steps(
    trainer_class: Callable[..., Trainer],
    adapter: Adapter,
    preprocess: Preprocess | None,
    inherited: Collection[str],
    **options: Any,
) -> Steps:
    """The steps for the options of a `Model`. A subclass's constructor takes only `options`."""
    options = declared_by(adapter).read(options, inherited)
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

    def figure(key: str, value: jax.Array) -> Figure:
        if exact := next((figure for figure in known if figure.value is value), None):
            return exact
        rows, weights = count_rows(batch), batch.sample_weight
        term = weigh_unlabelled(repr(key), value, rows, weights, differentiated=False)
        return Figure(term.mean(), Reading([term], SUM_OF_MEANS, False if _is_loss(key) else None))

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
