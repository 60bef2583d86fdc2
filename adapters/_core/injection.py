"""Arguments chosen by call signature."""

import difflib
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax

from adapters._core import call_config
from adapters._core.call_config import MODULE_NAMES, NEGATED, CallConfig, may_take_key, meaning
from adapters._core.errors import listing, suggestion
from adapters._core.trees import is_array, is_key, named_key

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Record = Callable[[str, Any], None]

# These also name ordinary inputs, so they are the first to give way to a positional argument.
_ALSO_DATA = ("key", "state")

_P = inspect.Parameter
_POSITIONAL = (_P.POSITIONAL_ONLY, _P.POSITIONAL_OR_KEYWORD)
_VARIADIC = (_P.VAR_POSITIONAL, _P.VAR_KEYWORD)


def without_partial(f: Any) -> Any:
    return without_partial(f.func) if isinstance(f, functools.partial) else f


def name_of(f: Any) -> str:
    """The name of a function, of the function inside a partial, or of an object's class."""
    return getattr(without_partial(f), "__name__", type(without_partial(f)).__name__)


def _bound_keywords(f: Any) -> set[str]:
    if isinstance(f, functools.partial):
        return f.keywords.keys() | _bound_keywords(f.func)
    return _bound_keywords(f.__wrapped__) if hasattr(f, "__wrapped__") else set()


class Injector:
    """One callable's signature, read once, and the rule that fills it.

    Errors call it by `label`. Under `fill_kwargs`, `**kwargs` receives all that is on offer.
    Modules do not use that: they tend to pass `**kwargs` on to layers that would refuse them.
    A module's `calling` adds the constants of its `functools.partial`, and its `inject=`.
    """

    def __init__(
        self,
        f: Callable[..., Any],
        label: str,
        calling: CallConfig | None = None,
        *,
        fill_kwargs: bool = False,
    ) -> None:
        self._made_from = f, label, calling
        calling = calling or CallConfig()
        self._args, self._keywords = calling.args, dict(calling.keywords)
        if self._args or self._keywords:
            f = self._with_constants(f, label, calling.is_side_call)
        try:
            parameters = list(inspect.signature(f).parameters.values())
        except ValueError:  # Some built-in callables publish no signature.
            parameters, fill_kwargs = [_P("args", _P.VAR_POSITIONAL)], False
        self.label = label
        self.bound = _bound_keywords(f)
        self._parameters = [p for p in parameters if p.name not in self.bound]
        self.named = {p.name: p for p in self._parameters if p.kind not in _VARIADIC}
        self._spelled = {own: name for own, name in calling.inject.items() if own in self.named}
        calling.seen.names.update(self._spelled)
        kinds = {p.kind for p in parameters}
        self._takes_args = _P.VAR_POSITIONAL in kinds
        self.takes_kwargs = _P.VAR_KEYWORD in kinds
        self._fill_kwargs = fill_kwargs and self.takes_kwargs
        self.takes_key = self.asks("rng") or any(map(may_take_key, self.named.values()))
        calling.seen.takes_key |= self.takes_key

    def __reduce__(self) -> tuple[Callable[..., "Injector"], Args]:
        # A function pickles by its name, though its defaults and annotations may not.
        return functools.partial(Injector, fill_kwargs=self._fill_kwargs), self._made_from

    def _with_constants(self, f: Callable[..., Any], label: str, is_side_call: bool) -> Any:
        """`f` with what `functools.partial` bound to its module, as far as that is meant for it."""
        names = (signature := inspect.signature(f)).parameters
        if is_side_call:
            self._args, self._keywords = (), {k: v for k, v in self._keywords.items() if k in names}
        try:
            signature.bind_partial(*self._args, **self._keywords)
        except TypeError as error:
            raise TypeError(
                f"What functools.partial binds does not fit {label}: {error}. "
                f"Its arguments are: {listing(names)}."
            ) from None
        return functools.partial(f, *self._args, **self._keywords)

    def asks(self, name: str) -> bool:
        """Whether the signature spells out `name` or a synonym."""
        return any(self._source(own, (name,)) for own in self.named)

    def receives(self, name: str) -> bool:
        """Whether a call would be handed `name`, by asking or through `**kwargs`."""
        return self._fill_kwargs or self.asks(name)

    def requires(self, name: str) -> bool:
        """Whether the signature asks for `name` and gives it no default."""
        required = (own for own, p in self.named.items() if p.default is p.empty)
        return any(self._source(own, (name,)) for own in required)

    def inputs(self, offered: Collection[str] = MODULE_NAMES) -> inspect.Signature:
        """The signature that is left for data once the offered names are taken out."""

        def as_input(p: inspect.Parameter) -> inspect.Parameter:
            if meaning(self._spelled.get(p.name, "")) == "y_true":
                return p.replace(annotation=call_config.Labels)
            is_optional = p.name in self.named and may_take_key(p)
            return p.replace(kind=_P.KEYWORD_ONLY, default=None) if is_optional else p

        left = [as_input(p) for p in self._parameters if not self._source(p.name, offered)]
        return inspect.Signature(sorted(left, key=lambda p: p.kind))

    def bind(self, args: Args, kwargs: Kwargs, offer: Mapping[str, Any]) -> tuple[Args, Kwargs]:
        """Arguments for one call: all of `args` and `kwargs`, and what it asks of `offer`."""
        injected = self._injected(len(args), kwargs, offer)
        positional = [own for own, p in self.named.items() if p.kind in _POSITIONAL]
        room = sum(own not in injected for own in positional)
        if len(args) > room and not self._takes_args:
            # Further inputs go to keyword-only arguments, and then to what would be injected.
            unfilled = [p.name for p in self._unfilled([*positional, *injected, *kwargs])]
            kwargs = dict(zip(unfilled, args[room:], strict=False)) | kwargs
            args = args[:room] + args[room + len(unfilled) :]
            yielding = [own for own in positional if own in injected]
            yielding.sort(key=lambda own: own not in _ALSO_DATA)
            for own in yielding[: len(args) - room]:
                del injected[own]

        values = {**injected, **kwargs}
        slots = [own for own in positional if own not in injected]
        if clash := [own for own in slots[: len(args)] if own in kwargs]:
            raise TypeError(f"{self.label} got {listing(clash)} both by position and by name.")
        values.update(zip(slots, args, strict=False))
        self._check(values, offer)
        if self._fill_kwargs:
            used = {self._source(own, offer) for own in [*self.named, *self.bound]}
            values = {name: offer[name] for name in offer if name not in used} | values

        # Whatever stands before a positional argument has to go by position as well.
        unnameable = {own for own, p in self.named.items() if p.kind is _P.POSITIONAL_ONLY}
        by_position = set(slots[: len(args)]) | (unnameable & values.keys())
        rest = args[len(slots) :]
        count = max((positional.index(own) + 1 for own in by_position), default=0)
        leading = positional if rest else positional[:count]
        first = [values.pop(own, self.named[own].default) for own in leading]
        return (*self._args, *first, *rest), self._keywords | values

    def _injected(self, count: int, kwargs: Kwargs, offer: Mapping[str, Any]) -> Kwargs:
        """The arguments that the offer fills, beside `count` positional inputs and `kwargs`."""
        injected = {}
        for own in self.named:
            if own not in kwargs and (source := self._source(own, offer)):
                spelled, value = self._spelled.get(own, own), offer[source]
                if source == "rng" and own in self._spelled:
                    value = _key_for(own, value)
                injected[own] = not value if spelled in NEGATED and source != spelled else value
        if "rng" in offer:
            unfilled = self._unfilled([*injected, *kwargs])
            short = sum(p.kind in _POSITIONAL for p in unfilled) - count
            for p in filter(may_take_key, reversed(unfilled)):
                if p.kind is _P.KEYWORD_ONLY or short > 0:
                    injected[p.name] = _key_for(p.name, offer["rng"])
                    short -= p.kind is not _P.KEYWORD_ONLY
        return injected

    def _unfilled(self, filled: Collection[str]) -> list[inspect.Parameter]:
        return [p for own, p in self.named.items() if p.default is p.empty and own not in filled]

    def _source(self, own: str, offered: Collection[str]) -> str | None:
        """The offered name that fills the parameter `own`, if any."""
        name = self._spelled.get(own, own)
        if name in offered:
            return name
        # Attention's key is not a random one, unless it has stepped aside as `key_`.
        if name == own == "key" and "query" in self.named and "key_" not in self.named:
            return None
        return meaning(name) if meaning(name) in offered else None

    def _check(self, values: Mapping[str, Any], offer: Mapping[str, Any]) -> None:
        unfilled = [p for own, p in self.named.items() if own not in values]
        if not unfilled:
            return
        spellings = [s for name in offer for s in (name, *call_config.SYNONYMS.get(name, ()))]
        for p in self._unfilled(values):
            advice = (
                " Pass several inputs as a tuple or a dict, or say what it stands for, as in "
                f"Model(..., inject={{{p.name!r}: 'training'}})."
            )
            raise TypeError(
                f"{self.label} asks for {p.name!r}, which is not on offer."
                f"{suggestion(p.name, spellings)} On offer: {listing(offer)}. Rename it, give it a "
                f"default or bind it with functools.partial.{advice * ('initializing' in offer)}"
            )
        for p in unfilled:
            # An argument that nearly has the name of a value that would otherwise go to none.
            close = difflib.get_close_matches(p.name, spellings, n=1, cutoff=0.9)
            meant = close[0] if close and len(p.name) > 5 and close != [p.name] else ""
            if isinstance(p.default, bool) and call_config.LIKE_A_MODE.search(p.name):
                meant = "training" if "train" in p.name else "inference"
            is_taken = self.asks(name := meaning(meant)) or name in map(meaning, self.bound)
            if not is_taken and offer.get(name) is not None:
                fix = f"pass Model(..., inject={{{p.name!r}: {meant!r}}})"
                raise TypeError(
                    f"{self.label} takes {p.name!r}, which is not on offer and so would keep its "
                    f"default. Did you mean {meant!r}? Then "
                    f"{fix if 'initializing' in offer else 'rename it'}. If not, bind it: "
                    f"functools.partial(..., {p.name}={p.default!r})."
                )


def _key_for(name: str, rng: Any) -> Any:
    """A key of its own for each argument, typed or raw like `rng`. A placeholder stays as it is."""
    if not is_array(rng):
        return rng
    return named_key(rng, name) if is_key(rng) else jax.random.key_data(named_key(rng, name))


class Request(NamedTuple):
    """One call of a module: its inputs, mode and key.

    The layers in `held` have frozen statistics. `record` takes each layer's path and output.
    """

    args: Args
    kwargs: Kwargs
    training: bool
    rng: jax.Array
    initializing: bool = False
    held: frozenset[str] = frozenset()
    record: Record | None = None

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
