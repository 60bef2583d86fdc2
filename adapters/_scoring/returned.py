"""What one call of a loss or metric returned, and what is left to do about its weights.

A user's function may have applied the weights itself, or divided by them. A trace of it tells.
"""

import dataclasses
import numbers
from collections.abc import Hashable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from adapters._core.added import add_metric
from adapters._core.compat import cached_property
from adapters._core.errors import listing, refuse
from adapters._core.trees import PyTree, as_float, is_array
from adapters._jaxpr.analysis import (
    calls_python,
    flow,
    interpret,
    is_callback,
    programs_in,
    shape_of,
    union,
)
from adapters._scoring import weighting
from adapters._scoring.labels import ALLOW
from adapters._scoring.module_for_loss import ModuleForLoss
from adapters._scoring.scorer import LossArguments, Scorer, masked_weights, rows_of
from adapters._scoring.sums import ratio
from adapters._scoring.weighting import OWN, Masked, Weighted, spread, takes_weights

# What a value is computed from, as bits.
INPUTS, LABELS, MODEL, WEIGHTS = 1, 2, 4, 8
WEIGHT_MASK = 16  # Whether a weight is 0, but not its size.
LABEL_MASK = 32  # A comparison of the labels with a number, which is how padding is left out.
NORMALIZED = 64  # A division by the weights.
COUNTED = 128  # A division by a scalar that the data alone decides.
OF_HOST = 256  # A callback that makes a value of several rows.
DATA = INPUTS | LABELS

_ARGUMENTS = {"batch": INPUTS, "x": INPUTS, "y_true": LABELS, "sample_weight": WEIGHTS}
_ARGUMENTS |= {"params": MODEL, "y_pred": MODEL}
_TOTALS = ("loss", "total_loss", "total")  # In a dict with one of these, the others are only logs.
_LINEAR = (
    *("reshape", "squeeze", "transpose", "broadcast_in_dim", "convert_element_type", "copy"),
    *("reduce_sum", "neg", "add", "sub"),
)

Addends = frozenset[int]
"""The expressions of which a value is a sum, whatever their factors. Equal ones have one number."""


@dataclasses.dataclass
class Returned:
    """The `values` that a scorer gave for the `offer`, once that was `prepared` for it.

    The function is traced again only if a question needs that.
    """

    scorer: Scorer
    offer: LossArguments
    prepared: LossArguments
    values: PyTree
    differentiated: bool = False

    @classmethod
    def by(cls, scorer: Scorer, offer: LossArguments, differentiated: bool = False) -> Self:
        prepared, mask = scorer.prepare(offer)
        values = scorer.invoke(prepared)
        values = values if mask is None else Masked(values, mask)
        return cls(scorer, offer, prepared, values, differentiated)

    def weigh(self, values: PyTree) -> Weighted:
        """Apply the weighting rule, once, to one array among the values."""
        scorer, offer = self.scorer, self.offer
        shape = jnp.shape(values.values if isinstance(values, Masked) else values)
        weights, rows = masked_weights(offer, shape), rows_of(offer)
        has_labels = offer.get("y_true") is not None and scorer.injector.receives("y_true")
        if has_labels and shape[:1] != (rows,) and shape not in ((), (1,)):
            raise ValueError(
                f"{scorer.label} returned shape {shape} for a batch of {rows} rows. "
                "Return one value per row, one per element with rows first, or a scalar."
            )
        fits, use = takes_weights(weights, shape, rows), self.use_of_weights(values)
        if use & NORMALIZED and (fits or not shape) and is_array(given := masked_weights(offer)):
            given = given if use & WEIGHTS else given != 0
            return weighting.weigh_mean(values, rows, given, self.differentiated)
        if use and not fits:  # It has dealt with the weights in a way of its own.
            return weighting.weigh_mean(values, rows)
        if use & WEIGHTS:
            values = ratio(values, spread(scorer.label, weights, shape))
        if has_labels and shape[:1] == (rows,):
            return weighting.weigh(scorer.label, values, weights, self.differentiated)
        if weights is not None and not fits:
            self._require_penalty(values)
        elif has_labels and weights is None:
            return weighting.weigh_mean(values, rows)
        return weighting.weigh_unlabelled(values, rows, weights, self.differentiated)

    def weigh_pair(self, pair: tuple[Any, Any]) -> Weighted:
        """The same for `(values, weights)` or `(mean, count)`."""
        label, offer, (values, weights) = self.scorer.label, self.offer, map(as_float, pair)
        weights = weights if values.ndim else weights.sum()
        if not weighting.weights_fit(weights, values.shape):
            raise ValueError(
                f"{label} returned values of shape {values.shape} with weights of shape "
                f"{weights.shape}. In (values, weights), give one weight per row or one per value."
            )
        factors = weights = spread(label, weights, values.shape)
        given = masked_weights(offer, values.shape)
        in_values, in_weights = map(self.use_of_weights, pair)
        if takes_weights(given, values.shape, rows_of(offer)) and not in_weights & WEIGHTS:
            weights = weights * (factors := spread(label, given, values.shape))
        elif given is not None and not in_values | in_weights:
            self._require_penalty(pair[0])
        if values.ndim and in_values & WEIGHTS and not in_values & NORMALIZED:
            values = ratio(values, factors)  # It has applied them itself, and once is enough.
        sums = weighting.weigh(label, values.ravel(), weights.ravel(), self.differentiated)
        if values.ndim:
            is_given = pair[1] is given or (in_weights and self.sources(pair[1]) == WEIGHT_MASK)
            is_mask = given is None and jnp.result_type(pair[1]) == jnp.bool_
            return sums.replace(basis=None, source=None if is_given or is_mask else OWN)
        if in_weights & WEIGHTS and is_array(given := masked_weights(offer)):
            return sums.replace(basis=None, count=weighting.count_scored(given), source=OWN)
        return sums.replace(basis=None, count=None)  # A count is as good as a mask.

    def use_of_weights(self, values: PyTree) -> int:
        """How the function has itself applied the weights to these of its values, as bits."""
        if not self.scorer.sees_weights or masked_weights(self.offer) is None:
            return 0
        if self.is_traceable:
            return self.sources(values) & (WEIGHTS | WEIGHT_MASK | NORMALIZED)
        is_mean = self.scorer.injector.asks("sample_weight") and not jnp.ndim(values)
        return WEIGHTS | NORMALIZED if is_mean else 0

    def refuse_unweighted(self, message: str) -> None:
        refuse("unweighted", self.offer.get(ALLOW, ()), f"{self.scorer.label} {message}")

    def _require_penalty(self, values: PyTree) -> None:
        """Refuse values that the weights cannot be applied to, if they score the data."""
        if self.scorer.sees_data and (not self.is_traceable or self.sources(values) & DATA):
            what = f"values of shape {jnp.shape(values)}" if jnp.ndim(values) else "a scalar"
            shape = jax.tree.map(jnp.shape, masked_weights(self.offer))
            self.refuse_unweighted(
                f"returns {what}, to which weights of shape {shape} cannot be applied, so they "
                "would be ignored. Return one value for each weight: leave out the mean, or slice "
                "the weights as the values are sliced. Or take a sample_weight argument, and "
                "return the weighted mean."
            )

    @property
    def is_traceable(self) -> bool:
        """False for a function that works only when it is run eagerly."""
        return self._trace is not None

    def sources(self, part: PyTree) -> int:
        """The bits of all that a part of the values is computed from."""
        return union([self._sources[id(leaf)] for leaf in jax.tree.leaves(part)])

    def is_of_host(self, part: PyTree) -> bool:
        """Whether Python works out this part of the values from several rows at once."""
        has_rows = jnp.shape(part)[:1] == (rows_of(self.offer),)
        if self.scorer.label_kind or not self.scorer.sees_data:
            return False
        if has_rows and (jax.config.jax_disable_jit or self.scorer.takes_module):  # type: ignore[attr-defined]
            return False  # Another call would mislead whoever debugs, or take long.
        return bool(self.sources(part) & OF_HOST) if self.is_traceable else not has_rows

    def is_divisor(self, part: PyTree) -> bool:
        """Whether the function divides by this array, or by its sum."""
        addends, divisors = self._sums
        return addends[id(part)] in divisors - {frozenset()}

    def includes(self, whole: PyTree, part: PyTree) -> bool:
        """Whether one array is the sum of another and something more."""
        addends = self._sums[0]
        return frozenset() < addends[id(part)] < addends[id(whole)]

    @cached_property
    def _trace(self) -> Any:
        """The function's program and the bits of its inputs, or None."""
        # The labels and the weights are in `batch` too, so each array gets its last role.
        inputs = {
            (id(leaf), mark == MODEL): (leaf, mark)
            for name, mark in _ARGUMENTS.items()
            for leaf in jax.tree.leaves((self.offer.get(name), self.prepared.get(name)))
            if is_array(leaf)
        }

        def traced(arrays: list[jax.Array]) -> list[Any]:
            new, offer = dict(zip(inputs, arrays, strict=True)), dict(self.prepared)
            for name in _ARGUMENTS.keys() & offer.keys():
                leaves, structure = jax.tree.flatten(offer[name])
                keys = ((id(leaf), _ARGUMENTS[name] == MODEL) for leaf in leaves)
                offer[name] = jax.tree.unflatten(structure, map(new.get, keys, leaves))
            if isinstance(module := offer.get("module"), ModuleForLoss):
                offer["module"] = module.on_trial(params=offer["params"])
            leaves = jax.tree.leaves(self.scorer.dry_run(offer))
            return [a if is_array(a) or isinstance(a, numbers.Real) else 0 for a in leaves]

        try:
            jaxpr = jax.make_jaxpr(traced)([leaf for leaf, _ in inputs.values()])
        except jax.errors.JAXTypeError:
            return None
        return jaxpr, [mark for _, mark in inputs.values()]

    @cached_property
    def _sources(self) -> dict[int, int]:
        jaxpr, marks = self._trace
        return self._by_leaf(flow(jaxpr, marks, _source_rule))

    @cached_property
    def _sums(self) -> tuple[dict[int, Addends], set[Addends]]:
        addends, divisors = _addends(self._trace[0])
        return self._by_leaf(addends), divisors

    def _by_leaf(self, found: list[Any]) -> dict[int, Any]:
        return dict(zip(map(id, jax.tree.leaves(self.values)), found, strict=True))


def terms_of(returned: Returned) -> dict[str, Weighted]:
    """Weigh what a loss returned: values, `(values, weights)`, `(loss, aux)`, or a dict."""
    result = returned.values
    if _is_pair(result) and not _are_weights(returned, *result):
        result, aux = result
        _log(returned, aux)
    if not isinstance(result, Mapping):
        result = {"": result}
    elif total := next((key for key in _TOTALS if key in result), None):
        if total == "loss" and "total_loss" in result:
            _require_no_total(returned, {key: result[key] for key in _TOTALS[:2]})
        _log(returned, {name: value for name, value in result.items() if name != total})
        result = {"": result[total]}
    elif not result:
        raise ValueError(f"{returned.scorer.label} returned an empty dict. Return a term or more.")
    _require_no_total(returned, result)
    return {str(name): _term(returned, part) for name, part in result.items()}


def _term(returned: Returned, result: Any) -> Weighted:
    if _is_pair(result) and all(map(_is_values, result)):
        return returned.weigh_pair(result)
    if _is_values(result):
        return returned.weigh(result)
    raise TypeError(
        f"{returned.scorer.label} returned {type(result).__name__}, but a loss must return an "
        "array, a pair (values, weights), or a dict of those."
    )


def _is_pair(result: Any) -> bool:
    return type(result) is tuple and len(result) == 2


def _is_values(result: Any) -> bool:
    return isinstance(result, Masked | numbers.Real) or hasattr(result, "shape")


def _are_weights(returned: Returned, first: Any, second: Any) -> bool:
    """Whether a pair is `(values, weights)` or `(mean, count)`, and not `(loss, aux)`."""
    if not (_is_values(first) and _is_values(second)) or (jnp.ndim(first) and not jnp.ndim(second)):
        return False
    if not returned.is_traceable:
        return bool(jnp.ndim(first)) or not jnp.issubdtype(jnp.result_type(second), jnp.floating)
    from_model = returned.sources(second) & MODEL
    if jnp.ndim(first):
        are_weights, in_doubt = not from_model, weighting.weights_fit(second, first.shape)
        doubt = "values and an array that depends on the model"
    else:
        are_weights = not from_model and returned.is_divisor(second)
        from_data = not from_model and returned.sources(second) & (DATA | WEIGHTS)
        in_doubt = bool(from_data and returned.sources(first) & COUNTED)
        doubt = "a mean and a value from the data that the mean was not divided by"
    if in_doubt and not are_weights:
        raise ValueError(
            f"{returned.scorer.label} returned {doubt}, which could be (loss, weights) or (loss, "
            "aux). For weights, return {'loss': (loss, weights)}. For a value to log, return "
            "(loss, {'name': aux})."
        )
    return are_weights


def _require_no_total(returned: Returned, terms: Mapping[Any, Any]) -> None:
    """Raise if a term is the sum of others, to which it would be added once more."""
    values = {name: term[0] if _is_pair(term) else term for name, term in terms.items()}
    arrays = {name: array for name, array in values.items() if is_array(array)}
    # An eager run is for debugging, where to call the loss twice at each step would mislead.
    if len(arrays) < 2 or jax.config.jax_disable_jit or not returned.is_traceable:  # type: ignore[attr-defined]
        return
    for name, whole in arrays.items():
        parts = [other for other, part in arrays.items() if returned.includes(whole, part)]
        if parts and name != "loss":
            raise ValueError(
                f"{returned.scorer.label} returned a dict in which {name!r} already includes "
                f"{listing(parts)}. If it is the whole loss, give it the key 'loss', and the other "
                "entries are only logged. If it is one term of several, take the others out of it."
            )


def _log(returned: Returned, aux: Any) -> None:
    """Log the named values that came with a loss, but not outputs such as logits."""
    states: Any = jax.tree.structure(returned.offer.get("states"))
    if states.num_leaves and states == jax.tree.structure(aux) and not is_array(aux):
        raise TypeError(
            f"{returned.scorer.label} returned new states, which would be lost. Let it ask for "
            "`module` and call that: the states that those calls change are kept."
        )
    for name, value in aux.items() if isinstance(aux, Mapping) else ():
        if _is_values(value) and jnp.shape(value) in ((), (rows_of(returned.offer),)):
            add_metric(str(name), value)


def _source_rule(equation: JaxprEqn, marks: list[int]) -> int | None:
    name, mark = equation.primitive.name, union(marks)
    if is_callback(equation) and mark & DATA:
        rows = {shape_of(variable)[:1] for variable in equation.invars} - {()}
        return mark | OF_HOST * any(shape_of(v)[:1] not in rows for v in equation.outvars if rows)
    if name == "scan" and any(map(calls_python, programs_in(equation))):
        return mark  # Under vmap, that is a callback for each row.
    if name in ("eq", "ne", "gt", "ge", "lt", "le"):
        # Indexing by the labels uses `lt`, to wrap negative numbers around.
        is_test = marks == [LABELS, 0] and not shape_of(equation.invars[1]) and name != "lt"
        return mark & ~WEIGHTS | WEIGHT_MASK * bool(mark & WEIGHTS) | LABEL_MASK * is_test
    if name == "div" or (name == "integer_pow" and equation.params["y"] < 0):
        divisor, is_scalar = marks[-1], not shape_of(equation.invars[-1])
        by_weights = divisor & WEIGHTS or (divisor & WEIGHT_MASK and not mark & WEIGHTS)
        by_count = is_scalar and divisor and not divisor & MODEL
        return mark | NORMALIZED * bool(by_weights) | COUNTED * bool(by_count)
    return None


def _addends(program: ClosedJaxpr) -> tuple[list[Addends], set[Addends]]:
    """Those of a program's results, and those of the scalars that it divides by."""
    known: dict[Hashable, int] = {}
    divisors: set[Addends] = set()

    def new(expression: Hashable) -> Addends:
        return frozenset([known.setdefault(expression, len(known))])

    def constant(atom: Any, value: Any) -> Addends:
        return new((id(atom),)) if shape_of(atom) else frozenset()  # A scalar is a mere factor.

    def step(equation: JaxprEqn, operands: list[Addends]) -> list[Addends]:
        name, inner = equation.primitive.name, programs_in(equation)
        are_scalars = not any(map(shape_of, equation.outvars))
        if name == "jit":
            return interpret(inner[0], operands, step, constant)
        if name == "div" and not shape_of(equation.invars[1]):
            divisors.add(operands[1])
            return operands[:1]
        # A count is often kept away from 0, as in `maximum(count, 1)`.
        is_scaled = (name == "mul" or (name == "max" and are_scalars)) and not all(operands)
        if name in _LINEAR or is_scaled or (are_scalars and not any(operands)):
            return [frozenset[int]().union(*operands)] * len(equation.outvars)
        numbers = [str(atom.val) for atom in equation.invars if isinstance(atom, Literal)]
        expression = name, id(equation) if inner else str(equation.params), *numbers, *operands
        return [new((*expression, place)) for place in range(len(equation.outvars))]

    return interpret(program, map(new, range(len(program.in_avals))), step, constant), divisors
