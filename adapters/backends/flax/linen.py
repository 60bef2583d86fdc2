"""Flax linen."""

import contextlib
import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from flax import core, errors, traverse_util
from flax import linen as nn
from jax.sharding import PartitionSpec

from adapters._core import trees
from adapters._core.added import add_loss, collect, unless_it_fails
from adapters._core.call_config import CallConfig, Flags, Modes, intercepting, is_loss_name
from adapters._core.contract import ModuleInfo, OutputStates, Weights
from adapters._core.devices import names_in
from adapters._core.errors import refuse
from adapters._core.injection import Args, Kwargs, Record, Request
from adapters._core.paths import by_path, join, names_of
from adapters._core.registry import loaded_type
from adapters._core.trees import Params, Preds, PyTree, States, cast_like
from adapters.backends._base import Backend
from adapters.backends._layers import flag_defaults, grew, mode_arguments, nested, recorded

FP8_SCALES = nn.fp8_ops.OVERWRITE_WITH_GRADIENT
_READ_ONLY = ("params", "intermediates", "perturbations")
_flat = traverse_util.flatten_dict


class LinenAdapter(Backend):
    """`params` is linen's "params" collection, and `states` holds the others by name."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(f"module {type(module).__name__!r}")
        if module.scope is not None:
            module, variables = module.unbind()
            self._weights = _split(core.unfreeze(variables)) if variables else None
        self._module, self._axis_rules = module, AxisRules()
        self._streams = {"dropout", "default"}  # NNX, behind its bridge, falls back on "default".
        self._always_writes = False  # Whether it updates its batch statistics in inference, too.

    def to_module(self, params: Params, states: States) -> nn.Module:
        rngs = {"params": jax.random.key(0)}  # Streams that are not named fall back on this one.
        return self._in_mode(self._modes(False)).bind(_merge(params, states), rngs=rngs)

    def layer_path(self, state_path: str) -> str:
        return state_path.partition("/")[2]

    def _info(self) -> ModuleInfo:
        info = super()._info().replace(is_overwritten=lambda p: p.startswith(f"{FP8_SCALES}/"))
        return info.replace(annotations=self._annotations, batch_axes=self._axis_rules.batch_axes)

    def _annotations(self, weights: PyTree) -> dict[str, PartitionSpec]:
        """What the boxes of `nn.with_partitioning` and its kin say."""
        specs: dict[str, PartitionSpec] = {}
        boxes = jax.tree.leaves_with_path(weights, lambda n: isinstance(n, nn.meta.AxisMetadata))
        for keys, box in boxes:
            if hasattr(box, "get_partition_spec"):
                is_logical = isinstance(box, nn.LogicallyPartitioned)
                own = box.rules if is_logical else None
                spec = self._axis_rules.resolved(box.get_partition_spec(), own, is_logical)
                specs |= dict.fromkeys(by_path(box, join(*names_of(keys))), spec)
        return specs

    def _init(self, request: Request) -> OutputStates:
        request = request._replace(initializing=False)
        if self._weights is not None:
            return super()._init(request)
        # In training mode, so that layers which only training uses get their weights.
        preds, variables = self._run(None, request := request._replace(training=True))
        params, states = _split(variables)
        states = states and self._starting_states(params, states, request)
        return OutputStates(preds, params, states)

    def _apply(self, params: Params, states: States, request: Request) -> OutputStates:
        preds, changed = self._run(_merge(params, states), request)
        if states is None:
            return OutputStates(preds, params, None)
        old, new = _flat(states), _flat(changed)
        carried = (p for p in old if p in new and not is_loss_name(p[0]))
        new = old | {p: new[p] for p in carried if not grew(old[p], new[p])}
        return OutputStates(preds, params, traverse_util.unflatten_dict(cast_like(new, old)))

    def _starting_states(self, params: Params, states: States, request: Request) -> States:
        """The starting states, without what an init in training mode sowed or updated."""

        def run(variables: PyTree, training: bool) -> dict[tuple[str, ...], Any]:
            with collect():  # The first call has reported its losses and metrics.
                return _flat(self._run(variables, request._replace(training=training))[1])

        start = _flat(states)
        if any(isinstance(value, tuple) for value in start.values()):
            again = jax.eval_shape(lambda: run(_merge(params, states), True))
            start = {path: old for path, old in start.items() if not grew(old, again.get(path))}
        if start:  # A layer that never asks is_initializing() has already updated its statistics.
            untouched = run(None, False)
            start = cast_like({path: untouched.get(path, start[path]) for path in start}, start)
        return trees.or_none(nested(start))

    def _in_mode(self, modes: Modes) -> nn.Module:
        """A copy in this mode. Its fields that are None are set, unless the call decides them."""
        is_decided = self._injector.asks("training") or self._injector.bound
        unset = [n for n, v in _fields(self._module).items() if v is None and not is_decided]
        return in_mode(self._module, modes).clone(**self._calling.flags(unset, modes.training))

    def _run(self, variables: PyTree, request: Request) -> tuple[Preds, dict[str, PyTree]]:
        """The output and the variables after one call, which makes them if given None."""
        rng, record, initializing = request.rng, request.record, variables is None
        # A loss that is sown with a `reduce_fn` must not add to that of the last call.
        variables = {name: v for name, v in (variables or {}).items() if not is_loss_name(name)}
        modes = self._modes(request.training, variables.get("params"), request.held)
        modes = modes.without_exceptions() if initializing else modes
        module = self._in_mode(modes)
        args, bound = request.bind(self._injector, initializing=initializing)
        for name, value in _fields(module).items():  # Linen refuses a flag that is set twice.
            is_set = isinstance(value, bool) and self._calling.flag(name, True) is not None
            if is_set and name in self._injector.named and not self._injector.requires(name):
                bound.pop(name, None)

        def forward(module: nn.Module) -> Preds:
            return self._method_of(module)(*args, **bound)

        # Init falls back on "params", so its result must not depend on what apply has learned.
        streams = {"dropout"} if initializing else set(self._streams)
        while True:
            rngs = {name: trees.named_key(rng, name) for name in sorted(streams)}
            try:
                with unless_it_fails(), intercepted(modes, "", record), self._axis_rules.entered():
                    if initializing:
                        rngs["params"] = trees.as_key(rng)
                        result = module.init_with_output(rngs, method=forward)
                    else:
                        open_ = mutable(request.training or self._always_writes)
                        result = module.apply(variables, rngs=rngs, method=forward, mutable=open_)
            except errors.ModifyScopeVariableError:
                if request.training or self._always_writes:
                    raise
                self._always_writes = True
            except errors.InvalidRngError as error:
                # Linen names a missing stream only in this error. Its fallback on "params"
                # would repeat one key across a scan that splits the stream by name.
                missing = re.search(r'needs PRNG for "(.+?)"', str(error))
                if missing is None or missing[1] in streams:
                    raise
                streams.add(missing[1])
                self._streams = self._streams | streams
            else:
                # What was sown into "losses", "aux_loss" or the like.
                for (collection, *path), sown in _flat(result[1]).items():
                    for value in jax.tree.leaves(sown) if is_loss_name(collection) else ():
                        add_loss(path[-1], value)
                return result[0], core.unfreeze(result[1])


def _split(variables: Mapping[str, Any]) -> Weights:
    states = {p: v for p, v in _flat(variables).items() if p[0] not in (*_READ_ONLY, "losses")}
    states = {p: v for p, v in states.items() if not (is_loss_name(p[0]) and type(v) is tuple)}
    return trees.as_weights(variables.get("params"), nested(states))


def _merge(params: Params, states: States) -> dict[str, Any]:
    return {**(states or {}), **({} if params is None else {"params": params})}


def mutable(statistics: bool) -> core.DenyList:
    """The collections that a call may change. Some modules train if "batch_stats" is one."""
    return core.DenyList(_READ_ONLY if statistics else (*_READ_ONLY, "batch_stats"))


def _fields(module: nn.Module) -> dict[str, Any]:
    own = (field.name for field in dataclasses.fields(module) if field.init)
    return {name: getattr(module, name) for name in own if name not in ("parent", "name")}


def in_mode(module: nn.Module, modes: Modes, path: str = "") -> nn.Module:
    """A copy with the flags set in its fields, its config objects and the modules that it holds."""
    copies: dict[int, nn.Module] = {}  # A module that is held twice must stay one.

    def copied(layer: nn.Module, path: str) -> nn.Module:
        if id(layer) not in copies:
            fields, mode = _fields(layer), modes.of(path)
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
def intercepted(modes: Modes, place: str, record: Record | None = None) -> Iterator[None]:
    """Bring the mode to the layers that a call makes, as far as their makers leave it open."""
    outermost: dict[str, nn.Module] = {}

    def interceptor(method: Callable[..., PyTree], args: Args, kwargs: Kwargs, context: Any) -> Any:
        outermost.setdefault("layer", layer := context.module)
        if modes.training and layer.scope is not None and not layer.is_initializing():
            object.__setattr__(layer, "sow", functools.partial(_sow, layer, modes.calling))
        if record and layer.scope is not None and context.method_name == "__call__":
            method = functools.partial(recorded, record, join(*layer.path), method)
        # Linen also runs copies of layers outside their model, where they have no path.
        if layer.scope is None or not (layer.path or layer is outermost["layer"]):
            return method(*args, **kwargs)
        path, function = join(place, *layer.path), context.orig_method.func
        _set_fields(layer, modes, path)
        if mode_args := mode_arguments(modes, path, layer, function):
            args, kwargs = mode_args.fill(context.orig_method, args, kwargs)
        kwargs = _undecided(layer, modes, path, function, len(args)) | kwargs
        if isinstance(layer, loaded_type("flax.nnx.bridge.ToLinen") or ()):
            from adapters.backends.flax.nnx import made_in_mode

            method = made_in_mode(layer, modes, path)(method)
        return method(*args, **kwargs)

    calling = modes.calling
    config = calling.inference, calling.frozen, modes.held, calling.allow, *calling.inject.items()
    key = modes.training, frozenset(modes.trusted), *config
    with nn.intercept_methods(interceptor), intercepting(key):
        yield


def _sow(layer: Any, calling: CallConfig, col: str, name: str, *args: Any, **kwargs: Any) -> Any:
    """Linen's `sow`, for all but a loss that would not be trained on."""
    is_kept = layer.is_mutable_collection(col) and (is_loss_name(col) or calling.loss_fn)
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
    mode, fields = modes.of(path), _fields(layer)
    flags = Flags(modes.calling, mode is not False).changes(layer, fields)
    if flags or modes.calling.flags((n for n, value in fields.items() if value is None), True):
        modes.trusted.add(path)
    for field in dataclasses.fields(layer) if flags and mode is not None else ():
        name = field.name
        is_open = name in modes.calling.inject or fields.get(name) is field.default
        if name in flags and modes.may_set(path, name, is_open):
            object.__setattr__(layer, name, flags[name])


def _undecided(layer: nn.Module, modes: Modes, path: str, function: Any, count: int) -> Kwargs:
    """The mode for each flag that is None as a field and as an argument, which linen refuses."""
    optional = (name for name, default in flag_defaults(function).items() if default is None)
    unset = [name for name in optional if getattr(layer, name, False) is None]
    flags = modes.calling.flags(unset, modes.of(path) is not False)
    given = list(inspect.signature(function).parameters)[1 : count + 1] if flags else []
    return {name: value for name, value in flags.items() if name not in given}


class AxisRules:
    """Flax's logical axis rules. The first that are seen in force are kept for all later calls."""

    def __init__(self) -> None:
        self._rules = tuple(nn.get_logical_axis_rules())

    def get(self) -> tuple[tuple[str, Any], ...]:
        self._rules = self._rules or tuple(nn.get_logical_axis_rules())
        return self._rules

    def entered(self) -> contextlib.AbstractContextManager[None]:
        return nn.logical_axis_rules(self.get())

    def batch_axes(self) -> tuple[str, ...]:
        return next((names_in(axes) for name, axes in self.get() if name == "batch"), ())

    def resolved(self, names: Any, own: Any, is_logical: bool) -> PartitionSpec:
        """The mesh axes for a weight's axis names, under its `own` rules or else the kept ones.

        A logical name without a rule is not split, unless there are no rules at all.
        """
        rules = tuple(own or self.get())
        if rules and (is_logical or dict(rules).keys() >= set(filter(None, names))):
            return nn.logical_to_mesh_axes(tuple(names), rules)
        return PartitionSpec(*(dict(rules[::-1]).get(name, name) for name in names))
