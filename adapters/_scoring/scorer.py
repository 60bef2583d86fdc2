"""What losses and metrics share: a named function of a batch, called by injection."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.errors import listing, suggestion, warn
from adapters._core.injection import Injector, name_of
from adapters._core.paths import snake_case
from adapters._core.trees import is_array
from adapters._scoring import weighting
from adapters._scoring.label_axis import aligned_labels
from adapters._scoring.label_kinds import Task
from adapters._scoring.optax_losses import recognise

Offer = Mapping[str, Any]

NAMED_LOSSES: dict[str, Callable[..., Any]] = {}
"""Filled by `adapters.losses`, and kept here because a loss's name is a metric's name too."""


def rows_of(offer: Offer) -> int:
    """The number of rows in the batch on offer."""
    parts = [offer.get(name) for name in ("y_true", "x", "y_pred")]
    return next((len(leaf) for leaf in jax.tree.leaves(parts) if jnp.ndim(leaf)), 1)


def with_arrays(offer: Offer) -> dict[str, Any]:
    """An offer made by hand, with arrays in place of lists of numbers."""

    def convert(name: str, value: Any) -> Any:
        numbers = isinstance(value, list) and not any(map(is_array, jax.tree.leaves(value)))
        data = name in ("y_true", "y_pred", "sample_weight")
        return jnp.asarray(value) if numbers and data else value

    return {name: convert(name, value) for name, value in offer.items()}


def from_name(kind: str, name: str, choices: Mapping[str, Callable[..., Any]]) -> Any:
    """The built-in loss or metric that a string names, logged under that string."""
    key = name if name in choices else snake_case(name)
    if key not in choices:
        raise ValueError(
            f"There is no {kind} called {name!r}.{suggestion(key, choices)} "
            f"Pass a function, or choose from: {listing(sorted(choices), limit=len(choices))}."
        )
    return choices[key](name=name)


def check_function(kind: str, f: Any) -> None:
    """Raise unless `f` can be the function of a loss or metric."""
    package = "adapters.losses" if kind == "loss" else "adapters.metrics"
    inner = f
    while isinstance(inner, functools.partial):
        inner = inner.func
    owners = (inner, *(inner if isinstance(inner, type) else type(inner)).__mro__)
    modules = [str(getattr(owner, "__module__", "")) for owner in owners]
    if any(m.startswith(("keras.src.losses", "keras.src.metrics")) for m in modules):
        raise TypeError(
            f"Got Keras's own {name_of(f)} as a {kind}. Keras expects probabilities and weighs "
            f"rows by another rule, so the figures would be wrong. Use a class from {package} "
            "or its name as a string, or write a function of (y_true, y_pred)."
        )
    if isinstance(f, type):
        raise TypeError(
            f"Got the class {f.__name__} as a {kind}, but needs an instance. "
            f"Write {f.__name__}() instead."
        )
    if isinstance(f, Scorer):
        raise TypeError(
            f"{type(f).__name__} is already a {f._kind}, so it cannot be the function of a {kind}. "
            "Give it its options directly, as in name='...'."
        )
    if not callable(f):
        raise TypeError(
            f"Got {f!r} as a {kind}. Pass a function such as f(y_true, y_pred), "
            f"or use an instance from {package} or its name as a string."
        )


class Scorer:
    """The base of `Loss` and `Metric`."""

    _kind: str
    _task: Task | None = None
    """What the function expects of its data; known for the built-in ones and for Optax's."""

    def __init__(self, f: Callable[..., Any], name: str | None, named_after: Any) -> None:
        check_function(self._kind, f)
        if name is not None and (not isinstance(name, str) or not name):
            raise TypeError(f"The name of a {self._kind} must be a non-empty string, got {name!r}.")
        default = snake_case(name_of(named_after)).replace("<lambda>", "lambda")
        self.name = name or default
        self._f, task = recognise(f)
        self._task = task or self._task
        self._injector = Injector(self._f, self._label, fill_kwargs=True)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(name={getattr(self, 'name', None)!r})"

    @property
    def _label(self) -> str:
        return f"{self._kind} {self.name!r}"

    @property
    def _aligns_labels(self) -> bool:
        """Whether label shapes follow from a task, rather than from a trace of the function."""
        return self._task is not None

    def _require_init(self) -> None:
        if not hasattr(self, "_injector"):
            raise TypeError(
                f"{type(self).__name__}.__init__ did not set the {self._kind} up. "
                "Call super().__init__() in it."
            )

    def _check_labels(self, y_true: np.ndarray, y_pred: jax.ShapeDtypeStruct) -> None:
        """Raise if these labels cannot be right. Runs on the host, outside the compiled step.

        `y_true` holds any number of rows, so only the rank and the last axis of `y_pred` apply.
        """
        if self._task and is_array(y_true) and y_true.size and hasattr(y_pred, "shape"):
            self._task.check(self._label, np.asarray(y_true), y_pred)

    def _doubt_predictions(self, y_pred: Callable[[], np.ndarray], affine: bool) -> str | None:
        """A warning if the first batch's predictions are not on the expected scale.

        Calling `y_pred` compiles a forward pass. `affine` says that they come straight from a
        linear layer, and so are not probabilities.
        """
        return self._task.doubt(self._label, y_pred, affine) if self._task else None

    def _prepare(self, offer: Offer) -> tuple[dict[str, Any], Any]:
        """The offer as the function needs it, and a mask of the labels that count, or None."""
        offer, mask = dict(offer), None
        if offer.get("y_true") is None and self._injector.requires("y_true"):
            raise ValueError(
                f"{self._label} needs labels, but the data has none. "
                "Pass y, or batches of the form (x, y)."
            )
        if offer.get("sample_weight") is None and self._injector.requires("sample_weight"):
            offer["sample_weight"] = jnp.ones(rows_of(offer))
        if self._task is not None:
            data = (offer.get(name) for name in ("y_true", "y_pred", "sample_weight"))
            offer["y_true"], offer["y_pred"], mask = self._task.prepare(self._label, *data)
        elif self._injector.receives("y_true") and self._injector.receives("y_pred"):
            offer["y_true"] = aligned_labels(self._rehearse, offer, rows_of(offer))
        return offer, mask

    def _call(self, offer: Offer) -> Any:
        """The function's values, which are yet to be weighted."""
        prepared, mask = self._prepare(offer)
        values = self._invoke(prepared)
        weighted = offer.get("sample_weight") is not None and self._injector.asks("sample_weight")
        if weighted and is_array(values) and values.shape[:1] == (rows_of(offer),):
            self._doubt_weighting(prepared)
        return values if mask is None else weighting.Masked(values, mask)

    def _invoke(self, offer: Offer) -> Any:
        args, kwargs = self._injector.bind((), {}, offer)
        return self._f(*args, **kwargs)

    def _rehearse(self, offer: Offer) -> Any:
        """Run all that the function does with the labels, for a trace to look at."""
        return self._invoke(offer)

    def _doubt_weighting(self, offer: Offer) -> None:
        try:
            trace = jax.make_jaxpr(lambda w: self._invoke({**offer, "sample_weight": w}))
            jaxpr = trace(offer["sample_weight"]).jaxpr
        except jax.errors.JAXTypeError:  # It works only when run eagerly.
            return
        if any(var is jaxpr.invars[0] for equation in jaxpr.eqns for var in equation.invars):
            warn(
                f"{self._label} uses sample_weight and returns a value for each row, which is "
                "then weighted again. Leave sample_weight out, or return the weighted mean."
            )

    def _weigh(self, values: Any, offer: Offer, *, differentiated: bool) -> weighting.Weighted:
        """Apply the weighting rule to what the function returned."""
        weights, rows = offer.get("sample_weight"), rows_of(offer)
        shape = jnp.shape(values.values if isinstance(values, weighting.Masked) else values)
        if not shape and self._injector.asks("sample_weight"):
            return weighting.weigh_mean(values, rows, weights, differentiated=differentiated)
        if offer.get("y_true") is None or not self._injector.receives("y_true"):
            return weighting.weigh_unlabelled(
                self._label, values, rows, weights, differentiated=differentiated
            )
        if shape[:1] == (rows,):
            return weighting.weigh(self._label, values, weights, differentiated=differentiated)
        if shape not in ((), (1,)):
            raise ValueError(
                f"{self._label} returned shape {shape} for a batch of {rows} rows. "
                "Return one value per row, one per element with rows first, or a scalar."
            )
        if weights is not None:
            raise ValueError(
                f"{self._label} returns a scalar, so the given weights cannot be applied to it. "
                "Return one value per row (leave out the mean), or take a sample_weight argument."
            )
        return weighting.weigh_mean(values, rows)
