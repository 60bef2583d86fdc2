"""Warnings of a mode that did not reach the module, read from what its traced steps do."""

import inspect
import re
from collections.abc import Mapping

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from adapters._core import scopes
from adapters._core.contract import Adapter, calling_of
from adapters._core.errors import listing, warn
from adapters._core.jaxprs import equations, flow, source_of, union
from adapters._core.keys import is_key
from adapters._core.paths import by_path
from adapters._core.trees import PyTree, is_float
from adapters._runtime.programs import PredictProgram, Program
from adapters._runtime.training import TrainProgram
from adapters._step import preprocess
from adapters._step.state import TrainState
from adapters._step.steps import Steps

# What a value is made from. Each bit above these stands for one dropout mask.
_INPUTS, _WEIGHTS, _NOISE, _UNIFORM, _FIRST_MASK = (1 << bit for bit in range(5))
_THRESHOLDS = ("lt", "le", "gt", "ge", "floor")
_STATISTIC = re.compile(r"(^|_)(mean|var|variance)(_ema)?$|^(ema|batch)_state_index$")


class ModeChecks:
    """Looks once at a model's training step, and once at a step in inference mode."""

    def __init__(self) -> None:
        self._done: set[bool] = set()

    def check(self, program: Program, steps: Steps, state: TrainState) -> None:
        training, jaxpr = isinstance(program, TrainProgram), program.traced.jaxpr
        if jaxpr is None or training in self._done:
            return
        self._done.add(training)
        statistics = _statistics(steps, state)
        draws = not training and any(e.primitive.name == "random_bits" for e, _ in equations(jaxpr))
        if not (statistics or draws):
            return
        masks, advice = _Masks(scopes.within(jaxpr, preprocess.SCOPE)), _advice(steps.adapter)
        marks = flow(jaxpr, sources := _sources(jaxpr, state), masks.rule)
        changed, result = jax.tree.unflatten(jax.tree.structure(program.traced.shapes), marks)
        if training:
            _check_training(statistics if _INPUTS in sources else [], result.states, advice)
            return
        outputs = result if isinstance(program, PredictProgram) else result.preds
        masks.check(union(jax.tree.leaves(outputs)), advice)
        paths = list(by_path(state))
        _check_inference(
            statistics, {paths[place]: mark for place, mark in changed.items()}, advice
        )


def _advice(adapter: Adapter) -> str:
    """How to name the flag that sets the mode, with those that it could be."""
    signature = adapter.input_signature() or inspect.Signature()
    arguments = [p.name for p in signature.parameters.values() if isinstance(p.default, bool)]
    flags = [*arguments, *sorted(calling_of(adapter).seen.flags - set(arguments))]
    return (
        f"Name the flag that sets the mode{f' (of {listing(flags, 8)})' if flags else ''}, as in "
        f"Model(..., inject={{{[*flags, 'my_flag'][0]!r}: 'training'}}), or with 'deterministic' "
        "if it is True in inference."
    )


def _check_training(statistics: list[str], states: PyTree, advice: str) -> None:
    marks = by_path(states)
    if still := [path for path in statistics if not marks.get(path, _INPUTS) & _INPUTS]:
        warn(
            f"Training leaves the batch statistics {listing(still, 4)} untouched, so their layers "
            f"are not in training mode. {advice} If they should stay as they are, name "
            "their layers in Model(..., inference=...)."
        )


def _check_inference(statistics: list[str], changed: Mapping[str, int], advice: str) -> None:
    if moving := [path for path in statistics if changed.get(f"states/{path}", 0) & _INPUTS]:
        warn(
            f"Prediction updates the batch statistics {listing(moving, 4)}, so their layers are "
            f"still in training mode, and a row's output depends on its batch. {advice}"
        )


def _statistics(steps: Steps, state: TrainState) -> list[str]:
    """The running means and variances of the layers that are meant to train."""
    recipe, calling, found = steps.recipe, calling_of(steps.adapter), []
    trained = recipe.freeze.trainable(state.params) - recipe.constants.stopped
    learning = {path.rpartition("/")[0] for path in trained}
    with_params = {path.rpartition("/")[0] for path in by_path(state.params)}
    for path, leaf in by_path(state.states).items():
        parts = steps.adapter.layer_path(path).split("/")
        place = next((i for i, part in enumerate(parts) if _STATISTIC.search(part)), None)
        if place is None or not is_float(leaf):
            continue
        layer = "/".join(parts[:place]).removesuffix("/~")
        # Without params beside it or such a collection, a mean is a constant that scales inputs.
        bare = "batch_stats/" in path and layer not in with_params
        trains = layer in learning or (bare and not calling.is_frozen(layer))
        if trains and not calling.in_inference(layer):
            found.append(path)
    return found


def _sources(jaxpr: ClosedJaxpr, state: TrainState) -> list[int]:
    """The marks of a step's arguments: the state's leaves, the batch's, and the batch's number."""
    fields = (path.partition("/")[0] for path in by_path(state))
    marks = [_NOISE if field in ("rng", "step", "pending") else _WEIGHTS for field in fields]
    return [*marks, *[_INPUTS] * (len(jaxpr.in_avals) - len(marks) - 1), _NOISE]


class _Masks:
    """Finds dropout: coins that are tossed with odds that no input or weight has a say in."""

    def __init__(self, exempt: set[int]) -> None:
        self._found: list[JaxprEqn] = []
        self._exempt = exempt  # By `id`. Hiding tokens at random looks just like dropout.

    def rule(self, equation: JaxprEqn, marks: list[int]) -> int | None:
        name, made_from = equation.params.get("name"), union(marks)
        if equation.primitive.name in _THRESHOLDS and is_float(equation.invars[0].aval):
            return self._mask(equation) if sorted(marks) in ([_UNIFORM], [0, _UNIFORM]) else None
        if not (_is_sampler(equation) and made_from):
            return None
        odds = union(marks[1:])  # The key comes first, and a module may hold it among its states.
        if name == "_bernoulli" and not odds & (_INPUTS | _WEIGHTS):
            return self._mask(equation)
        return _UNIFORM if name == "_uniform" and not odds else made_from | _NOISE

    def check(self, outputs: int, advice: str) -> None:
        live = [e for bit, e in enumerate(self._found) if outputs & (_FIRST_MASK << bit)]
        if live:
            where = f" (at {line})" if (line := source_of(live)) else ""
            warn(
                f"Prediction still runs dropout{where}, so the module is not in inference mode. "
                f"{advice} For Monte Carlo dropout, pass predict(seed=)."
            )

    def _mask(self, equation: JaxprEqn) -> int:
        if id(equation) in self._exempt:
            return _NOISE
        if any(isinstance(v, Literal) and v.val in (0, 1) for v in equation.invars):
            return 0  # A rate of 0 is how some modules turn dropout off.
        if not any(equation is known for known in self._found):
            self._found.append(equation)
        return _FIRST_MASK << next(i for i, known in enumerate(self._found) if known is equation)


def _is_sampler(equation: JaxprEqn) -> bool:
    """Whether this is the call of a function of `jax.random`, such as `_normal`."""
    is_private = equation.primitive.name == "jit" and equation.params["name"].startswith("_")
    return is_private and is_key(equation.invars[0].aval) and len(equation.outvars) == 1
