"""What `Loss` and `Metric` share: their names, their checks, and how a step sees them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from adapters._core.errors import listing, suggestion
from adapters._core.foreign import translated
from adapters._core.injection import name_of
from adapters._core.paths import snake_case
from adapters._core.trees import is_array
from adapters._scoring.scorer import DATA_ARGUMENTS, LossArguments, Scorer
from adapters._scoring.weighting import Weighted

T = TypeVar("T")
Named = dict[str, Weighted]
"""The terms of one loss. The only term of a loss that names none is called ""."""

BY_NAME: dict[str, dict[str, Callable[..., "Measurable"]]] = {"loss": {}, "metric": {}}
"""The built-in losses and metrics, by the names that their class statements give."""

_SHARED_ARGS = {
    "average": '"binary" (class 1 of two), "micro", "macro", "weighted", or None for an array by '
    'class. "auto" is "binary" for one output or two classes, and otherwise "macro".',
    "multi_label": "Whether each output is a yes or no of its own.",
    "threshold": "The probability above which a yes-or-no output is a yes; 0.5 by default.",
    "paths": 'Globs for the params that it covers, such as `"*/kernel"`. By default, all.',
    "from_logits": "False if the predictions are probabilities.",
    "ignore_label": "A label, such as padding, whose positions do not count.",
    "name": "Its key in the logs.",
    "weight": "A factor for this term in the total.",
}
"""What the docstring of a built-in loss or metric says of an argument that it does not describe."""


class Measure(NamedTuple, Generic[T]):
    """A loss or metric as a step sees it. `take(offer)` gives its terms or its `BatchSums`.

    If it `absorbs` a loss that the module adds, it is handed that as `ADDED`, to count it itself.
    One that `is_whole` is left out of training, and gets all outputs if the labels name none.
    """

    scorer: Scorer
    take: Callable[..., T]
    absorbs: str | None = None
    is_whole: bool = False


class Measurable:
    """A `Loss` or a `Metric`. A built-in one gives its `names` in its class statement."""

    _kind: str
    _label_kind: Any = None
    _take: Callable[..., Any]
    _per_output = False

    def __init_subclass__(cls, names: str = "", **others: Any) -> None:
        super().__init_subclass__(**others)
        if names:
            BY_NAME[cls._kind] |= dict.fromkeys(names.split(), cls)
            cls.__doc__ = _with_shared_args(cls)

    def __init__(self, f: Callable[..., Any], name: str | None, named_after: object) -> None:
        _check_function(self._kind, f)
        if name is not None and (not isinstance(name, str) or not name):
            raise TypeError(f"The name of a {self._kind} must be a non-empty string, got {name!r}.")
        self.name = name or snake_case(name_of(named_after)).replace("<lambda>", "lambda")
        self._f = f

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
        return Measure(scorer, functools.partial(self._take, scorer))

    def _take_by_hand(self, offer: LossArguments) -> Any:
        """For a call by the user, whose data may be lists of numbers."""
        lists = {name: offer[name] for name in DATA_ARGUMENTS if isinstance(offer.get(name), list)}
        plain = [name for name in lists if not any(map(is_array, jax.tree.leaves(lists[name])))]
        return self._measure().take({**offer, **{name: jnp.asarray(lists[name]) for name in plain}})


def resolve(kind: Any, given: Any, wrap: Callable[[Any], Measurable]) -> Measurable:
    """The loss or metric that a name, an object or a function stands for."""
    if not isinstance(given, str):
        given = translated(kind, given)
        return given if isinstance(given, Measurable) else wrap(given)
    choices = BY_NAME["loss"] | BY_NAME[kind]  # A loss's name is a metric's name too.
    if (key := given if given in choices else snake_case(given)) not in choices:
        raise ValueError(
            f"There is no {kind} called {given!r}.{suggestion(key, choices)} "
            f"Pass a function, or choose from: {listing(sorted(choices), limit=len(choices))}."
        )
    return choices[key](name=given)


def _check_function(kind: str, f: Any) -> None:
    if isinstance(f, type):
        raise TypeError(f"Got the class {f.__name__} as a {kind}. Write {f.__name__}() instead.")
    if isinstance(translated("metric", f), Measurable):
        raise TypeError(
            f"{name_of(f)} is already a loss or metric, so it cannot be the function of a "
            f"{kind}. Give it its options directly, as in name='...'."
        )
    if not callable(f):
        raise TypeError(
            f"Got {f!r} as a {kind}. Pass a function such as f(y_true, y_pred), or use an instance "
            f"from adapters.{'losses' if kind == 'loss' else 'metrics'} or its name as a string."
        )


def _with_shared_args(cls: Any) -> str:
    text = inspect.cleandoc(cls.__doc__ or "")
    shared = [name for name in inspect.signature(cls.__init__).parameters if name in _SHARED_ARGS]
    lines = [f"\n    {name}: {_SHARED_ARGS[name]}" for name in shared if f" {name}: " not in text]
    return text + "\n\nArgs:" * ("Args:" not in text) + "".join(lines)
