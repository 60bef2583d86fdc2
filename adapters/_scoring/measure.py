"""From a name, a function, a `Loss` or a `Metric` to the `Measure` that a step uses."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from adapters._core.errors import listing, suggestion
from adapters._core.foreign import translated
from adapters._core.injection import name_of
from adapters._core.paths import snake_case
from adapters._scoring.label_kinds import LabelKind
from adapters._scoring.scorer import Scorer

T = TypeVar("T")

NAMED_LOSSES: dict[str, Callable[..., "Measurable"]] = {}
"""Filled by `adapters.losses`, and kept here because a loss's name is a metric's name too."""


class Measure(NamedTuple, Generic[T]):
    """A loss or metric as a step sees it. `take(offer)` gives its terms or a `Reading`.

    Attributes:
        decays: Whether it is a penalty on the weights that amounts to weight decay.
        absorbs: The name of a loss that the module adds. This one is handed it as `ADDED`, and
            it is not counted separately.
    """

    scorer: Scorer
    take: Callable[..., T]
    decays: bool = False
    absorbs: str | None = None


class Measurable:
    """A `Loss` or a `Metric`: the named object behind which `measure_of` finds a `Measure`."""

    _kind: str
    _label_kind: LabelKind | None = None
    _take: Callable[..., Any]
    _decays = _per_output = False

    def __init__(self, f: Callable[..., Any], name: str | None, named_after: object) -> None:
        check_function(self._kind, f)
        if name is not None and (not isinstance(name, str) or not name):
            raise TypeError(f"The name of a {self._kind} must be a non-empty string, got {name!r}.")
        self.name, self._f = name or default_name(named_after), f

    def __repr__(self) -> str:
        return f"{type(self).__name__}(name={getattr(self, 'name', None)!r})"

    @property
    def _label(self) -> str:
        return f"{self._kind} {self.name!r}"

    def _measure(self) -> Measure[Any]:
        if not hasattr(self, "_f"):
            raise TypeError(
                f"{type(self).__name__}.__init__ did not set the {self._kind} up. "
                "Call super().__init__() in it."
            )
        scorer = Scorer(self._kind, self._f, self.name, self._label_kind, self._per_output)
        return Measure(scorer, functools.partial(self._take, scorer), self._decays)


def measure_of(given: Measurable) -> Measure[Any]:
    return given._measure()  # noqa: SLF001


def default_name(named_after: object) -> str:
    """The log key for a function or an instance."""
    return snake_case(name_of(named_after)).replace("<lambda>", "lambda")


def from_name(
    kind: str,
    name: str,
    choices: Mapping[str, Callable[..., Measurable]],
    resolve: Callable[[Measurable], Measure[T]],
) -> Measure[T]:
    """The built-in loss or metric that a string names, logged under that string."""
    key = name if name in choices else snake_case(name)
    if key not in choices:
        raise ValueError(
            f"There is no {kind} called {name!r}.{suggestion(key, choices)} "
            f"Pass a function, or choose from: {listing(sorted(choices), limit=len(choices))}."
        )
    return resolve(choices[key](name=name))


def check_function(kind: str, f: Any) -> None:
    """Raise unless `f` can be the function of a loss or metric."""
    package = "adapters.losses" if kind == "loss" else "adapters.metrics"
    if isinstance(f, type):
        raise TypeError(
            f"Got the class {f.__name__} as a {kind}, but needs an instance. "
            f"Write {f.__name__}() instead."
        )
    if isinstance(translated("metric", f), Measurable):
        raise TypeError(
            f"{name_of(f)} is already a loss or metric, so it cannot be the function of a "
            f"{kind}. Give it its options directly, as in name='...'."
        )
    if not callable(f):
        raise TypeError(
            f"Got {f!r} as a {kind}. Pass a function such as f(y_true, y_pred), "
            f"or use an instance from {package} or its name as a string."
        )
