"""Haiku's many kinds of transformed function, each as one kind."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import haiku as hk
import jax

from adapters._core.errors import listing, suggestion
from adapters._core.injection import Args, Kwargs
from adapters._core.paths import by_path
from adapters._core.trees import Params, PyTree, States

MULTI = (hk.MultiTransformed, hk.MultiTransformedWithState)
_FORWARD_NAMES = ("", "forward", "apply", "__call__", "call")


class Form(NamedTuple):
    """A function as the user wrote it, and transformed to take its inputs as `(args, kwargs)`."""

    original: Callable[..., Any]
    pure: hk.TransformedWithState


def form_of(f: Any, method: str | None) -> Form:
    """The form of `f`, or of the function of a `multi_transform` that `method` names."""
    if isinstance(f, MULTI):
        chosen = _choose(list(by_path(f.apply)), method)
        return _form_in_multi(f, lambda template, functions: by_path(functions)[chosen])
    if method is not None:
        raise TypeError(
            f"method={method!r} was given, but a Haiku function has no methods. Pass the result "
            "of hk.multi_transform, whose functions are chosen by their keys."
        )
    if isinstance(f, hk.Transformed | hk.TransformedWithState):
        # Only the original shows what functools.partial has bound.
        original = getattr(f.init, "_original_fn", functools.partial(f.init, None))
        return Form(original, _with_state_and_rng(f))
    return Form(f, hk.transform_with_state(lambda args, kwargs: f(*args, **kwargs)))


def template_of(f: Any) -> Form:
    """The function of a `multi_transform` that makes all the weights."""
    return _form_in_multi(f, lambda template, functions: template)


def _choose(names: list[str], method: str | None) -> str:
    usual = names if len(names) == 1 else [name for name in names if name in _FORWARD_NAMES]
    if method is None and len(usual) != 1:
        raise TypeError(
            f"The hk.multi_transform has the functions {listing(names)}. "
            f"Choose the one to train with, as in Model(..., method={names[0]!r})."
        )
    if method not in (None, *names):
        raise ValueError(
            f"The hk.multi_transform has no function {method!r}.{suggestion(method, names)} "
            f"Its functions are: {listing(names)}."
        )
    return usual[0] if method is None else method


def _form_in_multi(multi: Any, pick: Callable[[Any, Any], Callable[..., Any]]) -> Form:
    """The form of `pick(template, functions)`, from the user's factory: Haiku hides signatures."""
    init = multi.init
    while not hasattr(init, "_original_fn"):
        init = inspect.getclosurevars(init).nonlocals["f"].init
    factory, found = inspect.getclosurevars(init._original_fn).nonlocals["f"], []
    look = hk.transform_with_state(lambda: found.append(pick(*factory())))
    jax.eval_shape(look.init, jax.random.key(0))
    pure = hk.transform_with_state(lambda args, kwargs: pick(*factory())(*args, **kwargs))
    return Form(found[0], pure)


def _with_state_and_rng(f: Any) -> hk.TransformedWithState:
    """Any transformed function as one with state and a key, whose inputs are `(args, kwargs)`."""
    has_state = isinstance(f, hk.TransformedWithState)
    has_rng = "rng" in inspect.signature(f.apply).parameters
    signature = inspect.signature(getattr(f.init, "_original_fn", f.init))

    def call(function: Any, own: list[Any], args: Args, kwargs: Kwargs) -> Any:
        if kwargs.keys() & {"params", "state", "rng"}:  # By name, Haiku would take these itself.
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        out = function(*own, *args, **kwargs)
        return out if has_state else (out, {})

    def apply(params: Params, state: States, rng: jax.Array, *inputs: PyTree) -> PyTree:
        return call(f.apply, [params] + [state] * has_state + [rng] * has_rng, *inputs)

    return hk.TransformedWithState(lambda rng, *inputs: call(f.init, [rng], *inputs), apply)
