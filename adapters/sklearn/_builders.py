"""Builders: functions and classes that make a module once the size of the data is known."""

import contextlib
import difflib
import functools
import inspect
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax

PREFIX = "module__"

_OFFERED = ("n_outputs", "n_features", "rng", "key")
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def is_builder(module: Any) -> bool:
    return "n_outputs" in _parameters(module)


def defaults(module: Any) -> dict[str, Any]:
    """The default of each `module__` parameter that has one."""
    return {name: p.default for name, p in _tunable(module).items() if p.default is not p.empty}


def check_names(module: Any, names: Iterable[str], others: Iterable[str]) -> None:
    """Raise for a name that is no `module__` parameter. `others` are the estimator's own."""
    tunable, parameters = _tunable(module), _parameters(module).values()
    takes_any = is_builder(module) and any(p.kind is p.VAR_KEYWORD for p in parameters)
    for name in names:
        argument = name.removeprefix(PREFIX)
        if name.startswith(PREFIX) and not is_builder(module):
            raise ValueError(
                f"Invalid parameter {name!r}: the module is already made, so it has nothing to "
                f"tune. Pass a function that makes it, as in def build(n_outputs, {argument})."
            )
        if name.startswith(PREFIX) and argument in _OFFERED:
            raise ValueError(f"Invalid parameter {name!r}: fit fills {argument} in. Leave it out.")
        if name not in tunable and not (name.startswith(PREFIX) and takes_any):
            valid = sorted([*others, *tunable])
            close = [PREFIX + name] if PREFIX + name in tunable else []
            close += difflib.get_close_matches(name, valid, n=1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise ValueError(f"Invalid parameter {name!r}.{hint} Valid parameters are: {valid}.")


def build(module: Any, tuned: Mapping[str, Any], seed: int, **sizes: int) -> Any:
    """The module itself, or what it makes for these `sizes` if it is a builder."""
    parameters, name = _parameters(module), getattr(module, "__name__", "module")
    if not is_builder(module):
        is_code = inspect.isfunction(module) or inspect.isclass(module)
        if is_code and "params" not in parameters:
            raise TypeError(
                f"{name} has no argument called n_outputs, so it cannot make a module for this "
                f"data, and it has no weights of its own. Write {name}(n_outputs, ...), or pass "
                "the module that it makes."
            )
        return module
    for key, p in _tunable(module).items():
        if p.default is p.empty and key not in tuned:
            raise TypeError(
                f"{name} asks for {p.name!r}, which has no value. Pass {key}=..., or give it a "
                "default. Only n_outputs, n_features and rng, a JAX key, are filled in; for NNX, "
                "write nnx.Rngs(rng)."
            )
    rng = jax.random.key(seed)
    offer = {**sizes, "rng": rng, "key": rng}
    bound = module.keywords if isinstance(module, functools.partial) else {}
    arguments = {key: offer[key] for key in offer if key in parameters and key not in bound}
    arguments |= {key.removeprefix(PREFIX): value for key, value in tuned.items()}
    try:
        with _python_seeded(seed):
            made = module(**arguments)
    except AttributeError as error:
        if error.obj is rng:
            error.add_note(f"{name} was given a JAX key. For NNX, write rngs=nnx.Rngs(rng).")
        raise
    if made is None:
        raise TypeError(f"{name} returned None. End it with: return the_module")
    return made


def _parameters(module: Any) -> dict[str, inspect.Parameter]:
    """The arguments of a function or a class. A module that is already made has none."""
    if isinstance(module, functools.partial):
        left, given = list(_parameters(module.func).values())[len(module.args) :], module.keywords
        return {p.name: p.replace(default=given[p.name]) if p.name in given else p for p in left}
    if inspect.isclass(module):  # A metaclass or a __new__ may take anything, and so hide these.
        return dict(list(inspect.signature(module.__init__).parameters.items())[1:])
    is_function = inspect.isfunction(module) or inspect.ismethod(module)
    return dict(inspect.signature(module).parameters) if is_function else {}


def _tunable(module: Any) -> dict[str, inspect.Parameter]:
    parameters = _parameters(module).values() if is_builder(module) else ()
    own = (p for p in parameters if p.name not in _OFFERED and p.kind not in _VARIADIC)
    return {PREFIX + p.name: p for p in own}


@contextlib.contextmanager
def _python_seeded(seed: int) -> Iterator[None]:
    """Keras takes no key: it draws the seeds of its initializers from Python's generator."""
    before = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(before)
