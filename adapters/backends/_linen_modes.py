"""The training mode inside a Flax linen module, whose inner layers exist only during a call."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from flax import core
from flax import linen as nn

from adapters._core.calling import Calling, Modes, intercepting
from adapters._core.flags import Flags
from adapters._core.injection import Args, Kwargs
from adapters._core.names import is_loss_name
from adapters._core.paths import join, names_of
from adapters._core.refusals import refuse
from adapters._core.registry import loaded_type
from adapters._core.trees import PyTree
from adapters.backends._modes import flag_defaults, mode_arguments


def mutable(statistics: bool) -> core.DenyList:
    """The collections that a call may change. Some modules train if "batch_stats" is one."""
    never = ("params", "intermediates", "perturbations")
    return core.DenyList(never if statistics else (*never, "batch_stats"))


def fields_of(module: nn.Module) -> dict[str, Any]:
    own = (field.name for field in dataclasses.fields(module) if field.init)
    return {name: getattr(module, name) for name in own if name not in ("parent", "name")}


def in_mode(module: nn.Module, modes: Modes, path: str = "") -> nn.Module:
    """A copy with the flags set in its fields, its config objects and the modules that it holds."""
    copies: dict[int, nn.Module] = {}  # A module that is held twice must stay one.

    def copied(layer: nn.Module, path: str) -> nn.Module:
        if id(layer) not in copies:
            fields, mode = fields_of(layer), modes.of(path)
            changes = {} if mode is None else Flags(modes.calling, mode).changes(layer, fields)
            for name, value in (fields | changes).items():
                if isinstance(value, nn.Module | Mapping | list | tuple):
                    new = within(value, join(path, name))
                    changes |= {} if new is value else {name: new}
            copies[id(layer)] = layer.clone(**changes) if changes else layer
        return copies[id(layer)]

    def within(value: Any, path: str) -> Any:
        leaves, structure = jax.tree.flatten_with_path(value, lambda v: isinstance(v, nn.Module))
        new = [
            copied(leaf, "_".join((path, *names_of(keys)))) if _is_unbound(leaf) else leaf
            for keys, leaf in leaves
        ]
        same = all(a is b for a, (_, b) in zip(new, leaves, strict=True))
        return value if same else jax.tree.unflatten(structure, new)

    return copied(module, path)


def _is_unbound(value: Any) -> bool:
    return isinstance(value, nn.Module) and value.scope is None


@contextlib.contextmanager
def intercepted(modes: Modes, place: str = "") -> Iterator[None]:
    """Bring the mode to the layers that a call makes, as far as their makers leave it open."""
    outermost: dict[str, nn.Module] = {}

    def interceptor(method: Callable[..., PyTree], args: Args, kwargs: Kwargs, context: Any) -> Any:
        layer = context.module
        outermost.setdefault("layer", layer)
        if modes.training and layer.scope is not None and not layer.is_initializing():
            object.__setattr__(layer, "sow", functools.partial(_sow, layer, modes.calling))
        # Linen also runs copies of layers outside their model, where they have no path.
        if layer.scope is None or not (layer.path or layer is outermost["layer"]):
            return method(*args, **kwargs)
        path, function = join(place, *layer.path), context.orig_method.func
        _set_fields(layer, modes, path)
        if mode_args := mode_arguments(modes, path, layer, function):
            args, kwargs = mode_args.fill(context.orig_method, args, kwargs)
        kwargs = _undecided(layer, modes, path, function, len(args)) | kwargs
        if isinstance(layer, loaded_type("flax.nnx.bridge.ToLinen") or ()):
            from adapters.backends._nnx_modes import made_in_mode

            with made_in_mode(layer, modes, path):
                return method(*args, **kwargs)
        return method(*args, **kwargs)

    calling = modes.calling
    wishes = calling.inference, calling.frozen, modes.held, calling.allow, *calling.inject.items()
    key = modes.training, frozenset(modes.trusted), *wishes
    with nn.intercept_methods(interceptor), intercepting(key):
        yield


def _sow(layer: nn.Module, calling: Calling, col: str, name: str, *args: Any, **kwargs: Any) -> Any:
    """Linen's `sow`, for all but a loss that would not be trained on."""
    is_kept = layer.is_mutable_collection(col) and (is_loss_name(col) or calling.borrower)
    if not is_kept and (is_loss_name(col) or is_loss_name(name)):
        refuse(
            "lost_state",
            calling.allow,
            f"{type(layer).__name__} sows {name!r} into {col!r}, from where it is not added to "
            "the loss. Sow it into 'losses', and list that in the variable_axes of any nn.scan or "
            "nn.vmap around it. To log it only, call adapters.add_metric.",
        )
    return type(layer).sow(layer, col, name, *args, **kwargs)


def _set_fields(layer: nn.Module, modes: Modes, path: str) -> None:
    """Set the flags that are at their default. Any other value was chosen by the layer's maker."""
    mode, fields = modes.of(path), fields_of(layer)
    flags = Flags(modes.calling, mode is not False).changes(layer, fields)
    if flags or any(
        v is None and modes.calling.flag(n, True) is not None for n, v in fields.items()
    ):
        modes.trusted.add(path)
    for field in dataclasses.fields(layer) if flags and mode is not None else ():
        name = field.name
        is_open = name in modes.calling.inject or fields.get(name) is field.default
        if name in flags and (modes.forced(path) or (is_open and modes.sets_open_flag(path, name))):
            object.__setattr__(layer, name, flags[name])


def _undecided(layer: nn.Module, modes: Modes, path: str, function: Any, count: int) -> Kwargs:
    """The mode for each flag that is None as a field and as an argument, which linen refuses."""
    open_ = [name for name, default in flag_defaults(function).items() if default is None]
    mode = modes.of(path) is not False
    flags = {n: modes.calling.flag(n, mode) for n in open_ if getattr(layer, n, False) is None}
    if not any(value is not None for value in flags.values()):
        return {}
    given = list(inspect.signature(function).parameters)[1 : count + 1]
    return {name: value for name, value in flags.items() if value is not None and name not in given}
