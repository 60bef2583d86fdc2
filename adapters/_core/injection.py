"""Arguments chosen by call signature."""

import difflib
import functools
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax

from adapters._core.errors import listing, suggestion, warn
from adapters._core.keys import named_key

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_SYNONYMS = {
    "training": ("train", "is_training", "is_train", "deterministic", "inference"),
    "rng": ("key",),
    "states": ("state",),
    "y_true": ("target", "targets", "labels"),
    "y_pred": ("preds", "predictions", "logits", "predictor_outputs"),
    "x": ("inputs",),
}
_MEANING = {synonym: name for name, synonyms in _SYNONYMS.items() for synonym in synonyms}
_LIKE_A_MODE = re.compile(r"(^|_)(train|training|eval|inference)(_mode)?$|^use_running_average$")
_NEGATED = ("deterministic", "inference")
# These also name ordinary inputs, so they are the first to give way to a positional argument.
_ALSO_DATA = ("key", "state")

_P = inspect.Parameter
_POSITIONAL = (_P.POSITIONAL_ONLY, _P.POSITIONAL_OR_KEYWORD)
_VARIADIC = (_P.VAR_POSITIONAL, _P.VAR_KEYWORD)

MODULE_NAMES = ("training", "rng", "initializing")
"""What every module may ask for."""


def without_partial(f: Any) -> Any:
    return without_partial(f.func) if isinstance(f, functools.partial) else f


def name_of(f: Any) -> str:
    """The name of a function, of the function inside a partial, or of an object's class."""
    return getattr(without_partial(f), "__name__", type(without_partial(f)).__name__)


def mode_value(name: str, training: bool) -> bool | None:
    """What a flag called `name` holds in this mode, or None if the name is not a mode flag."""
    if _MEANING.get(name, name) != "training":
        return None
    return not training if name in _NEGATED else training


def _bound_keywords(f: Any) -> set[str]:
    if isinstance(f, functools.partial):
        return f.keywords.keys() | _bound_keywords(f.func)
    return _bound_keywords(f.__wrapped__) if hasattr(f, "__wrapped__") else set()


class Injector:
    """One callable's signature, read once, and the rule that fills it.

    Errors call it by `label`. Under `fill_kwargs`, `**kwargs` receives all that is on offer.
    Modules tend to pass theirs on to layers that would refuse them, so they get what they name.
    """

    def __init__(self, f: Callable[..., Any], label: str, *, fill_kwargs: bool = False) -> None:
        try:
            parameters = list(inspect.signature(f).parameters.values())
        except ValueError:  # Some built-in callables publish no signature.
            parameters, fill_kwargs = [_P("args", _P.VAR_POSITIONAL)], False
        self.label = label
        self._bound = _bound_keywords(f)
        self._parameters = [p for p in parameters if p.name not in self._bound]
        self._named = {p.name: p for p in self._parameters if p.kind not in _VARIADIC}
        kinds = {p.kind for p in parameters}
        self._takes_args = _P.VAR_POSITIONAL in kinds
        self.takes_kwargs = _P.VAR_KEYWORD in kinds
        self._fill_kwargs = fill_kwargs and self.takes_kwargs
        self._spelling_checked = False

    def asks(self, name: str) -> bool:
        """Whether the signature spells out `name` or a synonym."""
        return any(self._source(own, (name,)) for own in self._named)

    def receives(self, name: str) -> bool:
        """Whether a call would be handed `name`, by asking or through `**kwargs`."""
        return self._fill_kwargs or self.asks(name)

    def requires(self, name: str) -> bool:
        """Whether the signature asks for `name` and gives it no default."""
        required = (own for own, p in self._named.items() if p.default is p.empty)
        return any(self._source(own, (name,)) for own in required)

    def inputs(self, offered: Collection[str] = MODULE_NAMES) -> inspect.Signature:
        """The signature that is left for data once the offered names are taken out."""
        left = [p for p in self._parameters if not self._source(p.name, offered)]
        return inspect.Signature(left)

    def bind(self, args: Args, kwargs: Kwargs, offer: Mapping[str, Any]) -> tuple[Args, Kwargs]:
        """Arguments for one call: all of `args` and `kwargs`, and what it asks of `offer`."""
        injected = {
            own: not offer[source] if own in _NEGATED and source != own else offer[source]
            for own in self._named
            if own not in kwargs and (source := self._source(own, offer))
        }
        positional = [own for own, p in self._named.items() if p.kind in _POSITIONAL]
        if not self._takes_args:
            surplus = len(args) - sum(own not in injected for own in positional)
            yielding = [own for own in positional if own in injected]
            yielding.sort(key=lambda own: own not in _ALSO_DATA)
            for own in yielding[: max(surplus, 0)]:
                del injected[own]

        values = {**injected, **kwargs}
        slots = [own for own in positional if own not in injected]
        if clash := [own for own in slots[: len(args)] if own in kwargs]:
            raise TypeError(f"{self.label} got {listing(clash)} both by position and by name.")
        values.update(zip(slots, args, strict=False))
        self._check(values, offer)
        if self._fill_kwargs:
            used = {self._source(own, offer) for own in [*self._named, *self._bound]}
            values = {name: offer[name] for name in offer if name not in used} | values

        # Whatever stands before a positional argument has to go by position as well.
        unnameable = {own for own, p in self._named.items() if p.kind is _P.POSITIONAL_ONLY}
        by_position = set(slots[: len(args)]) | (unnameable & values.keys())
        rest = args[len(slots) :]
        count = max((positional.index(own) + 1 for own in by_position), default=0)
        leading = positional if rest else positional[:count]
        return (*(values.pop(own, self._named[own].default) for own in leading), *rest), values

    def _source(self, own: str, offered: Collection[str]) -> str | None:
        """The offered name that fills the parameter `own`, if any."""
        if own in offered:
            return own
        # Attention's key is not a random one, unless it has stepped aside as `key_`.
        if own == "key" and "query" in self._named and "key_" not in self._named:
            return None
        return _MEANING[own] if _MEANING.get(own) in offered else None

    def _check(self, values: Mapping[str, Any], offer: Mapping[str, Any]) -> None:
        unfilled = [p for own, p in self._named.items() if own not in values]
        if not unfilled:
            return
        spellings = [s for name in offer for s in (name, *_SYNONYMS.get(name, ()))]
        for p in unfilled:
            if p.default is p.empty:
                inputs = " Pass several inputs as a tuple or a dict." * ("initializing" in offer)
                raise TypeError(
                    f"{self.label} asks for {p.name!r}, which is not on offer."
                    f"{suggestion(p.name, spellings)} On offer: {listing(offer)}. Rename it, "
                    f"give it a default or bind it with functools.partial.{inputs}"
                )
        if not self._spelling_checked:
            self._spelling_checked = True
            for p in unfilled:
                close = difflib.get_close_matches(p.name, spellings, n=1, cutoff=0.9)
                close = close if len(p.name) > 5 and close != [p.name] else []
                is_flag = isinstance(p.default, bool) and _LIKE_A_MODE.search(p.name)
                if is_flag and "training" in offer:
                    close = ["training"]
                if close:
                    warn(
                        f"{self.label} takes {p.name!r}, which is not on offer and so keeps its "
                        f"default. Did you mean {close[0]!r}?"
                    )


class Request(NamedTuple):
    """One call of a module: its inputs, its mode and its key."""

    args: Args
    kwargs: Kwargs
    training: bool
    rng: jax.Array
    initializing: bool = False

    def bind(self, injector: Injector, **offer: Any) -> tuple[Args, Kwargs]:
        """The module's arguments. `offer` adds to the `MODULE_NAMES`, or replaces their values."""
        rng = offer["rng"] if "rng" in offer else named_key(self.rng, "")
        usual = {"training": self.training, "rng": rng, "initializing": self.initializing}
        return injector.bind(self.args, self.kwargs, usual | offer)


def inject_dependencies(
    f: Callable[..., Any], signature_f: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """Wrap `f` so that it is given only the keywords that it asks for.

    Synonyms are translated: offered `training=True`, a function that takes `deterministic`
    receives False. Positional arguments pass through.

    Args:
        f: The function to call.
        signature_f: The function whose signature decides, when `f` only forwards its arguments.

    Returns:
        A function that accepts any keywords.

    >>> inject_dependencies(lambda x, train: (x, train))(1, training=True, rng=None)
    (1, True)
    """
    source = f if signature_f is None else signature_f
    injector = Injector(source, repr(name_of(source)), fill_kwargs=True)

    def injected(*args: Any, **offer: Any) -> Any:
        args, kwargs = injector.bind(args, {}, offer)
        return f(*args, **kwargs)

    return functools.update_wrapper(injected, f, updated=())
