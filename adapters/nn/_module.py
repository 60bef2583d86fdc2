"""The base class of modules, and the rule that names them."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import jax

from adapters._core.call_config import CallConfig, Flags, may_take_key
from adapters._core.injection import Args, Injector, Kwargs, name_of
from adapters._core.paths import join, snake_case, unused_name
from adapters._core.trees import PyTree
from adapters.nn._run import Path, Run, current


class Module:
    """A layer or model that makes its weights as it is called. Subclass it and write `call`.

    Make submodules in `__init__` or inline. They are named after their class in snake case, then
    `_1`, `_2`, and one that is called twice shares its weights. The weights live in the `Model`,
    never on the module.

    Args:
        name: Its name in paths, in place of the class's.

    >>> class Scale(Module):
    ...     def call(self, x):
    ...         return x * self.add_parameter("scale", lambda: jax.numpy.ones(x.shape[-1]))
    """

    call: Callable[..., Any]
    name: str
    _origin: str

    def __new__(cls, *args: PyTree, **kwargs: PyTree) -> Self:
        # Set here, so that a subclass need not call super().__init__().
        self, caller = super().__new__(cls), sys._getframe(1)  # noqa: SLF001
        origin = f"{caller.f_code.co_filename}:{caller.f_lineno}"
        vars(self).update(name=snake_case(cls.__name__), _origin=origin)
        return self

    def __init__(self, *, name: str | None = None) -> None:
        if name is not None:
            self.name = _checked_name(name)

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> Any:
        return call_method(self, own_call(self), args, kwargs)

    def add_parameter(
        self, name: str, initializer: Callable[[], Any], trainable: bool = True
    ) -> jax.Array:
        """Return one of this module's weights, which is made while the model initializes.

        Args:
            name: Its name within this module.
            initializer: A function of no arguments that gives its first value.
            trainable: True puts it in `params`; False puts it in `states`.
        """
        run, path = self._locate()
        if not callable(initializer):
            raise TypeError(
                f"{label_of(self)} gives add_parameter({name!r}, ...) a value of type "
                f"{type(initializer).__name__}, but it takes a function: lambda: value."
            )
        path = (*path, _checked_name(name))
        run.origins.setdefault(path, self._origin)
        return run.read(label_of(self), path, initializer, trainable)

    def update_parameter(self, name: str, value: Any) -> None:
        """Give a new value to a parameter that is not trainable. Does nothing during init.

        Args:
            name: The name given to `add_parameter`.
            value: An array of the same shape; it is cast to the parameter's dtype.
        """
        run, path = self._locate()
        run.write(label_of(self), (*path, name), value)

    def next_key(self) -> jax.Array:
        """Return a new random key."""
        run, path = self._locate()
        return run.next_key(path)

    def is_training(self) -> bool:
        """Return whether the model is in training mode."""
        run, path = self._locate()
        return run.is_training(path)

    def is_initializing(self) -> bool:
        """Return whether this call only serves to make the weights."""
        return self._locate()[0].initializing

    def _locate(self) -> tuple[Run, Path]:
        run = current.get()
        if run is None:
            raise RuntimeError(
                f"The {label_of(self)} ({type(self).__name__}) was called outside a model, where "
                "it has no weights. Use adapters.Model(module).predict(x), or "
                "adapters.adapt(module).init(key)(x). Inside a model, use it in call, "
                "not in a module of another framework."
            )
        parent, taken = run.calls[-1] if run.calls else (None, set())
        if id(self) not in run.places:
            path = () if parent is None else (*parent, unused_name(self.name, taken))
            run.places[id(self)] = self, path
            _place_attributes(run, self, path)
        _, path = run.places[id(self)]
        if path and path[:-1] == parent:
            taken.add(path[-1])
        return run, path


def to_module(f: Callable[..., Any]) -> type[Module]:
    """Make a module class of a function, which may use other modules inline.

    Args:
        f: The body of `call`. If its first argument is called `self`, it receives the module.

    >>> from adapters import nn
    >>> @to_module
    ... def block(x):
    ...     return jax.nn.relu(nn.Linear(8)(x))
    >>> block().name
    'block'
    """
    if not callable(f) or isinstance(f, type | Module):
        raise TypeError(f"to_module takes a function, got {f!r}. Use a module as it is.")
    takes_self = inspect.isfunction(f) and list(inspect.signature(f).parameters)[:1] == ["self"]
    body = {"call": f if takes_self else staticmethod(f), "__doc__": f.__doc__}
    body["__module__"] = getattr(f, "__module__", __name__)  # Where pickle looks for the class.
    return type(name_of(f).strip("<>"), (Module,), body)


def label_of(module: Module) -> str:
    """How errors refer to a module."""
    path = run.places[id(module)][1] if (run := current.get()) and id(module) in run.places else ()
    return f"module {join(*path) or module.name!r}"


def own_call(module: Module) -> Callable[..., Any]:
    if not hasattr(module, "call"):
        raise TypeError(
            f"{type(module).__name__} has no method called 'call'. "
            "Write the forward pass as def call(self, x), not as __call__."
        )
    return module.call


def call_method(module: Module, method: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """Run a method as the module's forward pass, with what it asks for."""
    run, path = module._locate()  # noqa: SLF001
    calling = run.modes.calling
    calling.seen.note(module, method)
    config = CallConfig(inject=calling.inject, seen=calling.seen)
    injector = Injector(method, label_of(module), config)
    try:
        bound = inspect.signature(method).bind_partial(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"The arguments of {label_of(module)} do not fit call: {error}.") from None
    given = bound.arguments
    lacks_key = any(may_take_key(p) for name, p in injector.named.items() if name not in given)
    rng = run.next_key(path) if injector.asks("rng") or lacks_key else None
    offer = {"training": run.is_training(path), "initializing": run.initializing, "rng": rng}
    if run.modes.forced(join(*path)):
        flags = {name: calling.flag(name, False) for name in given}
        given.update({name: flag for name, flag in flags.items() if flag is not None})
    _, named = injector.bind((), given, offer)
    injected = {name: value for name, value in named.items() if name not in given}

    method = _in_mode(run, module, path, method)
    run.calls.append((path, set(run.held[path])))
    try:
        output = method(*bound.args, **bound.kwargs, **injected)
    finally:
        run.calls.pop()
    run.record(join(*path), output)
    return output


def _in_mode(run: Run, module: Module, path: Path, method: Any) -> Callable[..., Any]:
    """The method, of a copy of the module if there are flags to set."""
    mode = run.modes.of(join(*path))
    changes = {} if mode is None else Flags(run.modes.calling, mode).changes(module)
    if not changes or getattr(method, "__self__", None) is not module:
        return method
    other = object.__new__(type(module))
    vars(other).update(vars(module) | changes)
    run.places[id(other)] = other, path
    return method.__func__.__get__(other)


def _checked_name(name: Any) -> str:
    if not isinstance(name, str) or not name or "/" in name:
        raise ValueError(f"A name must be a non-empty string without '/', got {name!r}.")
    return name


def _place_attributes(run: Run, module: Module, path: Path) -> None:
    """Name submodules in the order of their attributes, whichever of them a call goes on to use."""
    placed: dict[str, Module] = {}
    for child in _modules_in(vars(module), set()):
        if id(child) not in run.places:
            placed[name := unused_name(child.name, placed)] = child
            run.places[id(child)] = child, (*path, name)
    run.held[path] = run.held.get(path, set()) | placed.keys()
    for name, child in placed.items():
        _place_attributes(run, child, (*path, name))


def _modules_in(value: Any, seen: set[int]) -> Iterator[Module]:
    if isinstance(value, Module):
        yield value
    elif isinstance(value, Mapping | list | tuple) and id(value) not in seen:
        seen.add(id(value))
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _modules_in(part, seen)
