"""How a module is to be called: by which method, with which constants, and in which mode."""

import copy
import dataclasses
import enum
import functools
import inspect
import numbers
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

from adapters._core.paths import above, all_nearby, by_path, join, matches, parts_of
from adapters._core.trees import Params

NEGATED = ("deterministic", "inference", "use_running_average", "eval_mode", "inference_mode")
SYNONYMS = {
    "training": (
        *("train", "is_training", "is_train", "train_mode", "training_mode"),
        *("enable_dropout", "update_stats", *NEGATED),
    ),
    "rng": ("key",),
    "states": ("state",),
    "y_true": ("target", "targets", "labels"),
    "y_pred": ("preds", "predictions", "logits", "predictor_outputs"),
    "x": ("inputs",),
}
SCORER_NAMES = {
    **{"module": "module", "model": "module", "batch": "batch", "grads": "grads"},
    **{"reference": "reference", "y": "y_true", "ys": "y_true", "xs": "x"},
}
"""Arguments of a loss or metric that are filled only if they have no default, and by what."""
MODULE_NAMES = ("training", "rng", "initializing")
"""What every module may ask for."""

_MEANING = {synonym: name for name, synonyms in SYNONYMS.items() for synonym in synonyms}
LIKE_A_MODE = re.compile(r"(^|_)(train|training|eval|inference)(_mode)?$")
_LIKE_A_KEY = re.compile(r"(^|_)p?rngs?(_|$)|_key$")


class Labels:
    """In a signature of inputs, the annotation of one that takes the labels, whatever its name."""


def meaning(name: str) -> str:
    """The name on offer of which this is a synonym, or else the name itself."""
    return _MEANING.get(name, name)


def is_loss_name(name: str) -> bool:
    """Whether a collection, a class or a sown value is called "aux_loss", `KLLoss` or the like."""
    return name.lower().endswith(("loss", "losses"))


def may_take_key(parameter: inspect.Parameter) -> bool:
    """Whether an argument such as `z_rng` gets a key when no input fills it."""
    return parameter.default is parameter.empty and bool(_LIKE_A_KEY.search(parameter.name))


def may_take_labels(parameter: inspect.Parameter) -> bool:
    """Whether an input gets the labels when `x` does not fill it.

    `labels=None` does not: many modules return a loss in place of their output when given them.
    """
    if parameter.annotation is Labels or parameter.name == "y_true":
        return True
    return meaning(parameter.name) == "y_true" and parameter.default is parameter.empty


# Part of JAX's cache key, since linen's `jit` and `remat` know nothing of what an interceptor does.
# Making one voids every cache of JAX, so that must not wait until a module is wrapped.
intercepting = jax.make_user_context(None)


@dataclasses.dataclass
class MatchedNames:
    """What the module's calls have come across, since many modules make their layers as they run.

    Attributes:
        names: The keys of `inject=` that matched an argument or a flag.
        layers: The paths of the layers, which `inference=` can select.
        flags: The booleans of the user's own classes that are not known to be modes.
        code: The file and first line of each layer's forward pass.
        has_dropout: Whether there is a dropout layer whose rate is not 0.
        takes_key: Whether a forward pass asks for a random key; `takes_mode`, for the mode.
        lost: Each state that a loss's call changed inside a JAX transform, with that call's mode.
        unlogged: The metrics that the module updates, and that cannot be logged.
    """

    names: set[str] = dataclasses.field(default_factory=set)
    layers: set[str] = dataclasses.field(default_factory=set)
    flags: dict[str, bool] = dataclasses.field(default_factory=dict)
    code: set[tuple[str, int]] = dataclasses.field(default_factory=set)
    has_dropout: bool = False
    takes_key: bool = False
    takes_mode: bool = False
    lost: set[tuple[str, bool]] = dataclasses.field(default_factory=set)
    unlogged: set[str] = dataclasses.field(default_factory=set)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Calls show the rest again, so a pickle of any release will do."""
        vars(self).update(vars(MatchedNames(state["names"], state["layers"])))

    def note(self, layer: Any, method: Any) -> None:
        """Record a layer, and the method of its class that calls it."""
        if code := getattr(inspect.unwrap(method), "__code__", None):
            self.code.add((code.co_filename, code.co_firstlineno))
        if "Dropout" in type(layer).__name__:
            rate = getattr(layer, "rate", getattr(layer, "p", 0))
            self.has_dropout |= isinstance(rate, float) and rate > 0


@dataclasses.dataclass(frozen=True)
class CallConfig:
    """The options with which one module is called. Paths start at the root of the whole model.

    Attributes:
        method: The forward pass, if that is not the module's usual one.
        is_side_call: Whether `method` is called beside the forward pass, by `predict` or by a loss.
            It then gets only those `keywords` that it names, and no `args`.
        args: Constants that `functools.partial` bound by position; `keywords`, by name.
        inject: For an argument or flag of the module, the name on offer that fills it.
        inference: Globs of the layers that never train.
        frozen: Whether `freeze` selects a path.
        held: Whether it selects a state, by the state's own path.
        optimized: Whether there is an optimizer, and this module is all that it trains.
        for_losses: Whether the losses call the module themselves, so it may lack a forward pass.
        loss_fn: A loss that is handed the module, and runs in place of the forward pass.
        own_seeds: Whether its initializers keep the seeds that its framework gave them.
        allow: The refusals that the user has lifted.
        place: The module's path in the whole model: its stage in a chain, or else "".
        seen: Filled as the module is called, for checks and warnings to read.
    """

    method: str | None = None
    is_side_call: bool = False
    args: tuple[Any, ...] = ()
    keywords: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    inject: Mapping[str, str] = dataclasses.field(default_factory=dict)
    inference: tuple[str, ...] = ()
    frozen: Callable[[str], bool] | None = None
    held: Callable[[str], bool] | None = None
    optimized: bool = False
    for_losses: bool = False
    loss_fn: Callable[[dict[str, Any]], Any] | None = None
    own_seeds: bool = False
    allow: tuple[str, ...] = ()
    place: str = ""
    seen: MatchedNames = dataclasses.field(default_factory=MatchedNames)

    def flag(self, name: str, training: bool) -> bool | None:
        """What an argument or attribute holds in this mode, or None if it is no mode flag."""
        spelled = self.inject.get(name, name.lstrip("_"))
        if meaning(spelled) != "training":
            return None
        if name in self.inject:
            self.seen.names.add(name)
        return not training if spelled in NEGATED else training

    def flags(self, names: Iterable[str], training: bool) -> dict[str, bool]:
        """The mode flags among these names, with what each holds in this mode."""
        return {name: on for name in names if (on := self.flag(name, training)) is not None}

    def in_inference(self, layer: str) -> bool:
        """Whether `inference=` selects a layer of this module."""
        self.seen.layers.add(path := join(self.place, layer))
        return any(selects_layer(pattern, path) for pattern in self.inference)

    def is_frozen(self, path: str) -> bool:
        return self.frozen is not None and self.frozen(join(self.place, path))


class Modes:
    """The mode of each layer during one call of a module, whose `params` show what is frozen.

    Attributes:
        held: The layers whose statistics are frozen, and which so have to run on them.
        trusted: The layers that take the mode as an argument, and so pass it on themselves.
    """

    def __init__(
        self, calling: CallConfig, training: bool, params: Params = None, held: Collection[str] = ()
    ) -> None:
        self.calling, self.training, self.held = calling, training, frozenset(held)
        self.trusted: set[str] = set()
        paths = by_path(params) if training and calling.frozen else ()
        self._among_frozen = all_nearby({path: calling.is_frozen(path) for path in paths})

    def of(self, layer: str) -> bool | None:
        """True to train and False not to. None leaves a frozen part in the mode that it has."""
        if self.forced(layer) or not self.training:
            return False
        is_part = layer or self.calling.place
        return None if is_part and self.is_frozen(layer) else True

    def is_frozen(self, layer: str) -> bool:
        return self.calling.is_frozen(layer) or self._among_frozen(layer)

    def forced(self, layer: str) -> bool:
        """Whether a layer must not train though its caller tells it to."""
        return self.calling.in_inference(layer) or layer in self.held

    def may_set(self, layer: str, flag: str, is_open: bool = True) -> bool:
        """Whether a flag is ours to set: forced, or left open and not below a trusted layer."""
        is_ours = flag in self.calling.inject or self.trusted.isdisjoint(above(layer))
        return (is_open and is_ours) or self.forced(layer)

    def without_exceptions(self) -> "Modes":
        """A copy that ignores `inference=` and `freeze`, so that all layers have one mode."""
        other = Modes(dataclasses.replace(self.calling, inference=(), frozen=None), self.training)
        other.trusted |= self.trusted
        return other


def selects_layer(pattern: str, layer: str) -> bool:
    """Like `matches`, and "teacher/*" also selects the layer "teacher" itself."""
    return matches(pattern, layer) or matches(pattern, layer + "/")


FRAMEWORKS = {"adapters"}
"""The packages whose classes are not the user's own. The backends add theirs."""
_DEPTH = 5  # Two config objects within each other, each of which may keep its settings in a dict.
_PLAIN = (type(None), str, numbers.Number, enum.Enum, jax.Array, np.ndarray, np.dtype, ModuleType)


class Flags(NamedTuple):
    """Sets the mode flags of a layer and its configs. `layers` holds the ids of objects to skip."""

    calling: CallConfig
    training: bool
    layers: Collection[int] = ()

    def changes(
        self, holder: Any, only: Mapping[Any, Any] | None = None, depth: int = _DEPTH
    ) -> dict[Any, Any]:
        """The new value of each part that is a flag or holds one, even if it is right already."""
        changed = {}
        for name, value in (parts(holder) if only is None else only).items():
            if isinstance(value, bool):
                if (flag := self.calling.flag(str(name), self.training)) is not None:
                    changed[name] = flag
                elif not from_framework(type(holder)) and str(name)[:1].isalpha():
                    self.calling.seen.flags.setdefault(str(name), value)
            elif depth and not (isinstance(value, _PLAIN) or callable(value)):
                inner = {} if id(value) in self.layers else self.changes(value, None, depth - 1)
                changed |= {name: _replaced(value, inner)} if inner else {}
        return changed

    def set(self, layer: Any, only: Mapping[str, Any] | None = None) -> None:
        """Change a layer that nobody else holds. Its config objects are shared, and are copied."""
        for name, value in self.changes(layer, only).items():
            object.__setattr__(layer, name, value)


def from_framework(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in FRAMEWORKS


def parts(value: Any) -> Mapping[Any, Any]:
    """The items of a container, or the attributes of another object and its class's flags."""
    if hasattr(type(value), "_fields") and isinstance(value, tuple):
        return dict(zip(type(value)._fields, value, strict=True))  # type: ignore[attr-defined]
    if isinstance(value, Mapping | list | tuple) or not hasattr(value, "__dict__"):
        return {} if isinstance(value, set) else dict(parts_of(value))
    return _class_flags(value.__class__) | vars(value)


@functools.lru_cache(maxsize=1024)
def _class_flags(cls: type) -> dict[str, bool]:
    inherited = {name: v for base in reversed(cls.__mro__) for name, v in vars(base).items()}
    return {name: value for name, value in inherited.items() if isinstance(value, bool)}


def _replaced(value: Any, changes: dict[Any, Any]) -> Any:
    if isinstance(value, tuple) and hasattr(value, "_replace"):
        return value._replace(**changes)
    if isinstance(value, list | tuple):
        return type(value)(changes.get(place, item) for place, item in enumerate(value))
    if isinstance(value, Mapping) and not isinstance(value, dict):
        return type(value)({**value, **changes})  # type: ignore[call-arg]
    new = copy.copy(value)
    for name, part in changes.items():
        if isinstance(new, dict):
            dict.__setitem__(new, name, part)
        # An EasyDict or the like keeps each item as an attribute too.
        if not isinstance(new, dict) or name in getattr(new, "__dict__", ()):
            object.__setattr__(new, name, part)
    return new
