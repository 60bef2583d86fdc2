"""`Trainer`, the public front of the standard steps, and the steps of a subclass of it."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from adapters._core.batch import Batch, as_batch, count_rows
from adapters._core.compat import get_opaque_trace_state
from adapters._core.contract import Adapter
from adapters._core.errors import Allow, allowed, check_choice, check_count, check_number, listing
from adapters._core.paths import by_path
from adapters._core.registry import adapt, adapt_with
from adapters._core.trees import Params, Preds, PyTree, States, all_finite, cast_like, select, widen
from adapters._core.wrapper import with_calling
from adapters._scoring.sums import OnHost
from adapters._scoring.weighting import SUM_OF_MEANS, BatchSums, weigh_unlabelled
from adapters._step import guard, update
from adapters._step.forward import require_values
from adapters._step.objective import Objective, WeightedLosses, start_mean_weights
from adapters._step.optax_special_cases import LossAt
from adapters._step.optimizers import Optimizers
from adapters._step.preprocess import Preprocess, Preprocessed
from adapters._step.report import SKIPPED, LogValue, Report, Scored
from adapters._step.state import TrainState
from adapters._step.steps import StandardSteps, Steps
from adapters._step.trainable import Freeze, FreezeSpec, merge, only
from adapters._wrappers.precision import CHOICES, HalfPrecision
from adapters._wrappers.remat import Remat

T = TypeVar("T")
Logs = dict[str, jax.Array]

# What passes between our steps and a subclass's `super()`, for which the signatures have no room.
_loss_at: ContextVar[LossAt] = ContextVar("loss_at")
_record: ContextVar["_Record"] = ContextVar("record")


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
        clip_norm: The greatest length of an update's whole gradient. A longer one is scaled down.
        precision: "bfloat16" or "float16" to run matmuls in 16 bits; weights stay as they are.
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
        ema: update.Decay = None,
        use_ema: bool = True,
        accumulate_steps: int = 1,
        clip_norm: float | None = None,
        precision: str | None = None,
        remat: Any = False,
        on_nonfinite: str = "raise",
        allow: Allow = (),
    ) -> None:
        check_choice("precision", precision, CHOICES)
        check_choice("on_nonfinite", on_nonfinite, ("raise", "skip"))
        update.check_decay(ema)
        if clip_norm is not None and not (clip_norm := check_number("clip_norm", clip_norm)):
            raise ValueError("clip_norm=0 would learn nothing. For no clipping, leave it out.")
        objective = Objective(loss, metrics, allow := allowed(allow))
        for_losses = objective.calls_module and not isinstance(adapter, Adapter)
        adapter = adapt_with(adapter, for_losses=True) if for_losses else adapt(adapter)
        frozen = Freeze(freeze, adapter)
        if freeze is not None:
            adapter = with_calling(adapter, frozen=frozen.selects, held=frozen.selects_state)
        adapter._get_calling().seen.lost.clear()  # Other losses may have left these.
        if allow:
            adapter = with_calling(adapter, allow=allow)
        if precision not in (None, "float32"):
            adapter = HalfPrecision(adapter, str(precision))
        self.adapter: Any = adapter if remat is False or remat is None else Remat(adapter, remat)
        optimizers = None if optimizer is None else Optimizers(optimizer)
        foreign = optimizers.foreign.values() if optimizers else ()
        self._recipe = update.StepConfig(
            objective=objective,
            optimizers=optimizers,
            freeze=frozen,
            ema=ema,
            use_ema=use_ema,
            accumulate_steps=check_count("accumulate_steps", accumulate_steps),
            clip_norm=clip_norm,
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
        steps, batch = _TrainerSteps(self), as_batch(batch)
        state = steps.init(rng, batch)
        # This state may go on to a trainer that freezes less.
        state = state.replace(ema_params=widen(state.ema_params))
        sources = by_path(batch.sample_weight, "sample_weight")
        state = state.replace(mean_weights={path: start_mean_weights() for path in sources} or None)
        # A batch that is only fit for predicting cannot show the loss terms to accumulate.
        if state.pending is None or (batch.y is None and self._recipe.objective.needs_labels):
            return state
        return steps.with_accumulators(state, batch)

    def train_step(self, state: TrainState, batch: Any) -> tuple[TrainState, Logs]:
        """Learn from one batch, and return the new state and this batch's logs.

        Args:
            state: The state before the step.
            batch: A `Batch`, or a tuple `(x, y)` or `(x, y, sample_weight)`.
        """
        state, report = _TrainerSteps(self).train(state, as_batch(batch))
        return state, _logs(report)

    def test_step(self, state: TrainState, batch: Any) -> Logs:
        """Return one batch's logs, in inference mode.

        Args:
            state: The state to evaluate.
            batch: A `Batch`, or a tuple `(x, y)` or `(x, y, sample_weight)`.
        """
        return _logs(_TrainerSteps(self).test(state, as_batch(batch)))

    def predict_step(self, state: TrainState, batch: Any) -> Preds:
        """Return one batch's predictions, in inference mode.

        Args:
            state: The state to predict with.
            batch: A `Batch`, or `x` alone. Wrap a tuple of inputs: `Batch((a, b))`.
        """
        preds, states = _TrainerSteps(self).predict(state, as_batch(batch)._replace(y=None))
        if (record := _record.get(None)) and record.trace == get_opaque_trace_state():
            record.states = states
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
        return _TrainerSteps(self).flush(state)


def make_steps(
    kind: Any,
    adapter: Adapter,
    preprocess: Preprocess | None,
    inherited: Any,
    pads: bool,
    **options: Any,
) -> Steps:
    """The steps of this `kind` of trainer, whose constructor takes only the `options`."""
    options = adapter._info().read(options, inherited)
    weights = options.pop("loss_weights")
    if weights is not None or ("loss" in inherited and options["loss"] is not None):
        options["loss"] = WeightedLosses(options["loss"], weights, "loss" in inherited, pads)
    for name in ("allow", "clip_norm"):  # A subclass may spell out its options, and lack these.
        if options[name] in (None, ()):
            del options[name]
    trainer = kind(adapter, **options)
    steps = _TrainerSteps(trainer) if type(trainer) is Trainer else _CustomSteps(trainer)
    return steps if preprocess is None else Preprocessed(steps, preprocess)


class _TrainerSteps(StandardSteps):
    """The steps behind a trainer's methods, which call its `apply_gradients` if it has its own."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer.adapter, trainer._recipe)  # noqa: SLF001
        self._trainer = trainer

    def _overrides(self, name: str) -> bool:
        return getattr(getattr(self._trainer, name), "__func__", None) is not getattr(Trainer, name)

    def _optimize(self, state: TrainState, grads: Params, loss: LossAt) -> TrainState:
        if not self._overrides("apply_gradients"):
            return super()._optimize(state, grads, loss)
        zeros = jax.tree.map(lambda p: jnp.zeros_like(p, jnp.result_type(p, float)), state.params)
        with _setting(_loss_at, loss):
            new = self._trainer.apply_gradients(state, merge(zeros, grads))
        # The standard step counts, even if the subclass did.
        return self._accepted("apply_gradients", state, new).replace(step=state.step)

    def _accepted(self, method: str, old: TrainState, new: object) -> TrainState:
        """The state that a subclass's method gave, with frozen weights as they were."""
        method, freeze = f"{type(self._trainer).__name__}.{method}", self.step_config.freeze
        if not isinstance(new, TrainState):
            raise TypeError(f"{method} must return a TrainState, got {type(new).__name__}.")
        if new.mean_weights is None:  # It has made a TrainState from the fields that it knows.
            new = new.replace(mean_weights=old.mean_weights)
        before, after = ({p: jnp.shape(a) for p, a in by_path(s).items()} for s in (old, new))
        if changed := [path for path in before | after if before.get(path) != after.get(path)]:
            raise ValueError(
                f"{method} added, removed or reshaped {listing(changed)}. The state must keep its "
                "structure and shapes: create all of it in init."
            )
        params = merge(new.params, only(old.params, freeze.frozen(old.params)))
        states = freeze.hold_states(old.params, new.states, old.states)
        return cast_like(new.replace(params=params, states=states), old)


class _CustomSteps(_TrainerSteps):
    """A subclass's steps, judged by their values, which are the same after `jit` or `tree.map`."""

    _calls_standard = False

    def init(self, rng: jax.Array, batch: Batch) -> TrainState:
        return (self._trainer.init if self._overrides("init") else super().init)(rng, batch)

    def with_accumulators(self, state: TrainState, to: Batch | list[str]) -> TrainState:
        # With an init and a loss of its own, it may never give the module a batch as it comes.
        is_apart = self._overrides("init") and not self.step_config.objective.loss_names
        return state if is_apart and isinstance(to, Batch) else super().with_accumulators(state, to)

    def train(self, state: TrainState, batch: Batch) -> tuple[TrainState, Report]:
        if not self._overrides("train_step"):
            return super().train(state, batch)
        with _setting(_record, _Record()) as record:
            result = self._trainer.train_step(state, batch)
        self._calls_standard |= record.trained  # A step under its own jit is traced only once.
        new, logs = self._checked(state, result)
        skipped = logs.pop(SKIPPED, 0)
        losses = [value for key, value in logs.items() if _is_loss(key)] or list(logs.values())
        trained = [report for report in record.reports if report.finite is not None]
        finite = all_finite(losses) & jnp.array([one.finite for one in trained], bool).all()
        is_guarded = set(map(id, losses)) <= {id(value) for one in trained for value in one.values}
        if not is_guarded:
            finite &= guard.result_is_finite(self.step_config, new, state)
        if state.pending is None:  # Accumulating is left to the standard step, which counts.
            new = self._count_and_average(state, new, finite)
        if not is_guarded:
            new = select(finite, new, self._close_batch(state, finite, finite, None))
        applied = finite & (skipped == 0) if self.step_config.checks_gradients else None
        return new, dataclasses.replace(record.report(logs, batch), finite=finite, applied=applied)

    def rehearse(self, state: TrainState, batch: Batch) -> Report:
        is_own = self._overrides("train_step")
        return self.train(state, batch)[1] if is_own else super().rehearse(state, batch)

    def share(self, state: TrainState, whole: jax.Array, batch: Batch) -> update.Share:
        if self._overrides("train_step"):
            raise ValueError("The trainer has a train_step of its own.")
        return super().share(state, whole, batch)

    def test(self, state: TrainState, batch: Batch) -> Report:
        with _setting(_record, _Record()) as record:
            logs = self._trainer.test_step(state, batch)
        return record.report(logs, batch)

    def predict(self, state: TrainState, batch: Batch) -> tuple[Preds, States]:
        if not self._overrides("predict_step"):
            return super().predict(state, batch)
        with _setting(_record, _Record()) as record:
            return self._trainer.predict_step(state, batch._replace(y=None)), record.states

    def flush(self, state: TrainState) -> TrainState:
        return self._trainer.flush(state)

    def _checked(self, old: TrainState, result: object) -> tuple[TrainState, Logs]:
        method = f"{type(self._trainer).__name__}.train_step"
        match result:
            case tuple((TrainState() as new, Mapping() as logs)):
                new = self._accepted("train_step", old, new)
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
            moved = update.average(self.adapter, self.step_config, new, old.step)
            new = select(finite & ~averaged, moved, new)
        return new.replace(step=new.step + (finite & ~counted).astype(new.step.dtype))


@dataclasses.dataclass
class _Record:
    """What the standard steps reported to a subclass's step, which sees only plain arrays.

    `reports` and the module's latest `states` leave out what was made under a JAX transform, whose
    arrays must not escape from it.
    """

    reports: list[Report] = dataclasses.field(default_factory=list)
    states: States = None
    scored: tuple[Scored, ...] = ()
    weight_sources: tuple[str, ...] = ()
    trained: bool = False
    trace: object = dataclasses.field(default_factory=get_opaque_trace_state)

    def report(self, logs: Logs, batch: Batch) -> Report:
        """An array from a standard step keeps its exact sums. Others are averaged over the rows."""
        known = {id(log.value): log for one in self.reports for log in one.log_values().values()}

        def averaged(key: str, value: jax.Array) -> LogValue:
            term = weigh_unlabelled(value, count_rows(batch), batch.sample_weight, False)
            direction = False if _is_loss(key) else None
            return LogValue(term.mean(), BatchSums([term], SUM_OF_MEANS, direction))

        values = {key: known.get(id(value)) or averaged(key, value) for key, value in logs.items()}
        preds = self.reports[-1].preds if self.reports else None
        return Report.of(values, preds, self.states, self.scored, self.weight_sources)


def _logs(report: Report) -> Logs:
    """A standard step's logs. The sums behind them go to the open record, if there is one."""
    if record := _record.get(None):
        record.scored = tuple(dict.fromkeys(record.scored + report.scored))
        record.weight_sources += report.weight_sources
        record.trained |= report.finite is not None
        if record.trace == get_opaque_trace_state():
            record.reports, record.states = [*record.reports, report], report.states
    elif late := [key for key, i, _ in report.keys if isinstance(report.sums[i].fold, OnHost)]:
        raise ValueError(
            f"One step has no value for {listing(late)}, which only fit and evaluate of a Model "
            "work out. Leave such metrics out of a Trainer of your own."
        )
    logs = {key: log.value for key, log in report.log_values().items()}
    if report.applied is not None:
        logs[SKIPPED] = (~report.applied).astype(jnp.float32)
    return logs


@contextlib.contextmanager
def _setting(variable: ContextVar[T], value: T) -> Iterator[T]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def _is_loss(key: str) -> bool:
    """Whether a word of the key names a loss, as in `d_loss` and `logloss`."""
    words = set(re.findall("[a-z]+", key)) - {"gloss", "floss"}
    return any(word.endswith(("loss", "losses")) for word in words)


def _differ(a: PyTree, b: PyTree) -> jax.Array:
    same = jax.tree.map(lambda x, y: jnp.array_equal(x, y, equal_nan=True), a, b)
    return ~jnp.array(jax.tree.leaves(same), bool).all()
