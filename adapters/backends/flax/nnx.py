"""Flax NNX."""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.extend.core import JaxprEqn

from adapters._core import compat, trees
from adapters._core.added import add_loss, with_added
from adapters._core.call_config import MODULE_NAMES, Flags, Modes, is_loss_name, parts
from adapters._core.contract import ModuleInfo, OutputStates, WeightOrigin, Weights
from adapters._core.errors import listing, refuse
from adapters._core.injection import Injector, Request, name_of
from adapters._core.paths import join
from adapters._core.trees import Params, Preds, PyTree, States, is_array, named_key, strong
from adapters._jaxpr.analysis import flow, union
from adapters.backends._base import Backend
from adapters.backends._layers import Layers, grew, intercept, is_mixed, nested, pass_modes, watch
from adapters.backends.flax import linen

Path = tuple[Any, ...]

_OFFERED = (*MODULE_NAMES, "rngs")
_KINDS: tuple[compat.VariableKind, ...] = ("hijax", "ref")
_NOT_CARRIED = (nnx.RngState, nnx.Intermediate, nnx.Perturbation)
_VIEW_FLAGS = ("deterministic", "use_running_average")


class NNXAdapter(Backend):
    """`params` holds each `nnx.Param`, and `states` the other variables, as nested dicts.

    Random streams are in neither: each call keys them anew from its `rng`.
    """

    _offered = _OFFERED

    def __init__(self, module: nnx.Module) -> None:
        super().__init__(f"module {type(module).__name__!r}")
        own = {path: v for path, v in nnx.iter_graph(module) if isinstance(v, nnx.Variable)}
        self._weight_origins = _origins(module, own)
        self._axis_rules = linen.AxisRules()
        # Hijax and reference variables are changed in place, so calls work on ordinary ones.
        self._kinds = {kind: {p for p in own if compat.is_of_kind(own[p], kind)} for kind in _KINDS}
        self._module = nnx.clone(self._with_kinds(module, False))
        self._graphdef, self._variables = _split(self._module)
        self._params: dict[Path, Any] = {}
        self._states: dict[Path, Any] = {}
        for path, variable in self._variables.items():
            leaves = jax.tree.leaves(variable)
            if leaves and all(map(_is_numeric, leaves)) and not isinstance(variable, _NOT_CARRIED):
                inexact = all(trees.is_inexact(strong(leaf)) for leaf in leaves)
                into = self._params if inexact and isinstance(variable, nnx.Param) else self._states
                into[path] = jax.tree.map(strong, _value(variable))
        self._weights = nested(self._params), nested(self._states)

    def to_module(self, params: Params, states: States) -> nnx.Module:
        module = self._build(self._flat(params, states), jax.random.key(0))
        _set_modes(_layers(module), Modes(self._calling, False))
        return self._with_kinds(module, True)

    def initial_weights(self) -> Weights | None:
        return None if self._bare_arrays() else super().initial_weights()

    def _bare_arrays(self) -> list[Path]:
        """Those that may train: a module with no `Param` was written for `jax.grad`."""
        if self._weight_origins or not self._calling.optimized:
            return []
        return [path for path, v in self._variables.items() if is_array(v) and trees.is_float(v)]

    def _info(self) -> ModuleInfo:
        scales = [p for p in self._states if type(self._variables[p]).__name__ == linen.FP8_SCALES]
        info = super()._info()
        return info.replace(
            known_weights=lambda: (nested(self._params), nested(self._states)),
            missing_in_version1=tuple(join(*p) for paths in self._kinds.values() for p in paths),
            is_overwritten={join(*path) for path in scales}.__contains__,
            annotations=self._annotations,
            batch_axes=self._axis_rules.batch_axes,
        )

    def _annotations(self, weights: PyTree) -> dict[str, jax.sharding.PartitionSpec]:
        specs = {}
        for path, variable in self._variables.items():
            data = variable.get_metadata() if isinstance(variable, nnx.Variable) else {}
            # Flax has given the annotation each of these names.
            names = data.get("out_sharding") or data.get("sharding_names") or data.get("sharding")
            if names:
                rules = *(data.get("sharding_rules") or ()), *self._axis_rules.get()
                spec = getattr(names, "spec", names)
                specs[join(*path)] = self._axis_rules.resolved(spec, rules, False)
        return specs

    def _init(self, request: Request) -> OutputStates:
        values = {p: trees.with_zeros(v) for p, v in (self._params | self._states).items()}
        trained = list(self._params)
        if bare := {path: values[path] for path in self._bare_arrays()}:
            modes, training = self._modes(True), request._replace(training=True)
            trained = _acting_as_weights(bare, lambda new: self._run(values | new, modes, training))
        params = {path: values[path] for path in trained}
        states = {path: values[path] for path in self._states if path not in params}
        preds, _ = self._run(values, self._modes(False), request)
        return OutputStates(preds, nested(params), nested(states))

    def _apply(self, params: Params, states: States, request: Request) -> OutputStates:
        modes = self._modes(request.training, params, request.held)
        values, mixed = self._flat(params, states), is_mixed(params, states)
        preds, after = self._run(values, modes, request, mixed)
        new = {path: value for path, value in after.items() if _at(states, path) is not None}
        return OutputStates(preds, params, nested(new))

    def _with_kinds(self, module: nnx.Module, wanted: bool) -> nnx.Module:
        """The module with its hijax and reference variables as such, or as ordinary ones."""
        for kind, paths in self._kinds.items():
            module = compat.with_kind(nnx, module, kind, wanted, paths) if paths else module
        return module

    def _flat(self, params: Params, states: States) -> dict[Path, Any]:
        found = {p: (_at(params, p), _at(states, p)) for p in (*self._params, *self._states)}
        if lack := [join(*p) for p, (a, b) in found.items() if a is None and b is None]:
            raise ValueError(f"The given params and states of {self._label} lack {listing(lack)}.")
        return {path: state if param is None else param for path, (param, state) in found.items()}

    def _build(self, values: dict[Path, Any], rng: jax.Array) -> nnx.Module:
        """A new module that shares no variable with any other."""
        variables = {}
        for path, variable in self._variables.items():
            value, structure = values.get(path, _value(variable)), jax.tree.structure(variable)
            if isinstance(variable, nnx.RngKey):
                value = jax.random.split(named_key(rng, join(*path)), value.shape)
            elif isinstance(variable, nnx.RngCount):
                value = jnp.zeros(value.shape, value.dtype)
            variables[path] = jax.tree.unflatten(structure, jax.tree.leaves(value))
        return _merge(self._graphdef, variables)

    def _run(
        self, values: dict[Path, Any], modes: Modes, request: Request, mixed: bool = False
    ) -> tuple[Preds, dict[Path, Any]]:
        """The output of one call, and the states after it, without whatever it sowed."""
        with compat.ordinary_variables(nnx), self._axis_rules.entered():
            module = self._build(values, request.rng)
            _set_modes(layers := _layers(module), modes)
            for place, layer in layers:
                if isinstance(layer, nnx.bridge.ToNNX):
                    _open_bridge(layer, modes, place, request.rng)
            pass_modes(layers, modes, nnx.BatchNorm if mixed else ())
            watch([pair for pair in layers if not _is_sequential(pair[1])], request.record)
            preds = _call(self._method_of(module), self._injector, request)
            if request.record:
                request.record("", preds)
                return preds, {}
            after = dict(nnx.to_flat_state(nnx.state(module)))
            for path, new in after.items():
                if not (path in self._variables or _is_loss(new) or isinstance(new, _NOT_CARRIED)):
                    self._check_new_variable(module, path, new, request)
        carried = {path: values[path] for path in self._states}
        may_lose_loss = modes.training and self._calling.loss_fn is None
        for path, variable in after.items():
            if _is_loss(variable):
                _add_losses(str(path[-1]), values.get(path), _value(variable))
            elif path in carried and not grew(values[path], _value(variable)):
                carried[path] = trees.cast_like(_value(variable), values[path])
            elif may_lose_loss and path not in self._params and is_loss_name(str(path[-1])):
                refuse(
                    "lost_state",
                    self._calling.allow,
                    f"{self._label} keeps {join(*path)!r} in a variable that is not added to the "
                    "loss. Give that a class called Loss, or call adapters.add_loss. To log it "
                    "only, call adapters.add_metric.",
                )
        return preds, carried

    def _check_new_variable(self, module: Any, path: Path, new: Any, request: Request) -> None:
        """Refuse a variable that a call made, if it is a weight or a second call would read it."""
        message = (
            f"{self._label} made {join(*path)!r} during a call, so each step would start it "
            "afresh. Make it in __init__, or call the module once before wrapping it."
        )
        if isinstance(new, nnx.Param | nnx.BatchStat):
            raise ValueError(message)
        graphdef, variables = _split(module)

        def again(variable: Any) -> PyTree:
            other = _merge(graphdef, variables | {path: variable})
            preds = _call(self._method_of(other), self._injector, request)
            after = nnx.to_flat_state(nnx.state(other))
            # A counter reads itself, while `sow` only keeps what it had.
            own = [v for p, v in after if p == path and not isinstance(_value(v), tuple)]
            return preds, own, [v for _, v in after if _is_loss(v)]

        if "lost_state" not in self._calling.allow:
            jaxpr = jax.make_jaxpr(with_added(again))(variables[path])
            if any(flow(jaxpr, [1] * len(jaxpr.in_avals))):
                refuse("lost_state", self._calling.allow, message)


def _split(module: nnx.Module) -> tuple[Any, dict[Path, Any]]:
    graphdef, state = nnx.split(module)
    return graphdef, dict(nnx.to_flat_state(state))


def _merge(graphdef: Any, variables: dict[Path, Any]) -> nnx.Module:
    return nnx.merge(graphdef, nnx.from_flat_state(variables), copy=True)


def _value(variable: Any) -> Any:
    """The value of a variable as it is stored, or an attribute that is a bare array."""
    return compat.raw_value(variable) if isinstance(variable, nnx.Variable) else variable


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, int | float | complex | jnp.generic) or trees.is_weight(leaf)


def _at(tree: PyTree, path: Path) -> Any:
    for key in path:
        tree = tree[key] if tree is not None and key in tree else None
    return tree


def _origins(module: nnx.Module, variables: dict[Path, Any]) -> dict[str, WeightOrigin]:
    """Each param at all its paths. NNX lists a shared one at its first path alone."""
    found = {join(*p): WeightOrigin(v) for p, v in variables.items() if isinstance(v, nnx.Param)}
    for first, *others in nnx.find_duplicates(module):
        start = join(*first) + "/"
        within = {p: origin for p, origin in found.items() if (p + "/").startswith(start)}
        for other in others:
            found |= {join(*other, path[len(start) :]): origin for path, origin in within.items()}
    return found


def _is_loss(variable: Any) -> bool:
    """Whether a variable's class is called `Loss`, `KLLoss` or the like, as NNX has none."""
    return is_loss_name(type(variable).__name__)


def _add_losses(name: str, before: PyTree, after: PyTree) -> None:
    """Add what a call assigned to a loss variable, or sowed into it."""
    old = jax.tree.leaves(before)
    sown = isinstance(before, tuple) and isinstance(after, tuple)
    for value in jax.tree.leaves(after)[len(old) * sown :]:
        if not any(value is leaf for leaf in old):
            add_loss(name, value)


def _acting_as_weights(
    bare: Mapping[Path, jax.Array], call: Callable[[dict[Path, jax.Array]], tuple[PyTree, PyTree]]
) -> list[Path]:
    """The bare arrays that a gradient would reach, and that the module itself never changes.

    `call` gives the module's outputs for values of these arrays, and their values afterwards.
    """

    def traced(values: list[jax.Array]) -> PyTree:
        (preds, after), added = with_added(call)(dict(zip(bare, values, strict=True)))
        return [after[path] for path in bare], preds, added.losses

    def differentiable(equation: JaxprEqn, marks: list[int]) -> int | None:
        stops = equation.primitive.name == "stop_gradient"
        return 0 if stops or not any(trees.is_float(v.aval) for v in equation.outvars) else None

    jaxpr = jax.make_jaxpr(traced)(list(bare.values())).jaxpr
    read = union(flow(jaxpr, [1 << i for i in range(len(bare))], differentiable)[len(bare) :])
    same = [new is old for new, old in zip(jaxpr.outvars, jaxpr.invars, strict=False)]
    return [path for i, path in enumerate(bare) if same[i] and read >> i & 1]


def _layers(module: nnx.Module, place: str = "") -> Layers:
    """A module and all within it by path, each before its own layers."""
    found = sorted(nnx.iter_graph(module), key=lambda item: len(item[0]))
    return [(join(place, *path), node) for path, node in found if isinstance(node, nnx.Module)]


def _set_modes(layers: Layers, modes: Modes) -> None:
    """Put layers in their modes, in each of NNX's ways."""
    wanted = [(layer, modes.of(path)) for path, layer in layers]
    # `train()` also reaches the frozen layers within, whose attributes are put back at the end.
    kept = [(layer, parts(layer)) for layer, mode in wanted if mode is None]
    identities = {id(layer) for _, layer in layers}
    for place, (layer, mode) in enumerate(wanted):
        training = mode is not False
        own = {n: v for n, v in parts(layer).items() if not str(n).startswith("_pytree__")}
        Flags(modes.calling, training, identities).set(layer, own)
        if hasattr(type(layer), "set_view"):
            named = inspect.signature(layer.set_view).parameters
            takes_any = any(p.kind is p.VAR_KEYWORD for p in named.values())
            layer.set_view(**modes.calling.flags((*named, *_VIEW_FLAGS * takes_any), training))
        if own.get("decode", False) is None:  # Attention refuses to run until it is told.
            layer.decode = False
        if place == 0 or (modes.training and not training):
            # Through the class, in case a flag called `train` hides the method.
            (type(layer).train if training else type(layer).eval)(layer)
    for layer, before in kept:
        layer.__dict__.update({name: value for name, value in before.items() if value is not None})


def _open_bridge(bridge: Any, modes: Modes, path: str, rng: jax.Array) -> None:
    """Give a linen module inside an NNX one the mode, a key and mutable collections."""

    def around(call: Any, /, *args: PyTree, **kwargs: PyTree) -> Any:
        if kwargs.get("mutable") is None:
            kwargs["mutable"] = linen.mutable(modes.of(path) is not False)
        kwargs["rngs"] = compat.bridge_streams(call.__self__, kwargs.get("rngs"))
        with linen.intercepted(modes, path):
            return call(*args, **kwargs)

    inner, rngs = compat.bridge_attributes(bridge)
    setattr(bridge, inner, linen.in_mode(getattr(bridge, inner), modes, path))
    intercept(bridge, around)
    if getattr(bridge, rngs) is None:
        setattr(bridge, rngs, nnx.data(nnx.Rngs(named_key(rng, path))))


@contextlib.contextmanager
def made_in_mode(bridge: Any, modes: Modes, path: str) -> Iterator[None]:
    """Set the modes of the NNX module that a `ToLinen` makes anew in each call."""
    make = bridge.nnx_class

    def make_in_mode(*args: Any, **kwargs: Any) -> nnx.Module:
        _set_modes(_layers(module := make(*args, **kwargs), path), modes)
        return module

    object.__setattr__(bridge, "nnx_class", make_in_mode)
    try:
        yield
    finally:
        object.__setattr__(bridge, "nnx_class", make)


def _call(layer: Any, injector: Injector, request: Request) -> Preds:
    """Call a layer with what it asks for. A `Sequential` is opened, to see what its layers ask."""

    def injected(index: int, part: Any) -> Callable[..., Preds]:
        own = Injector(part, f"layer {name_of(part)!r}")
        if not (_is_sequential(part) or own.takes_key or any(map(own.asks, _OFFERED))):
            return part
        inner = request._replace(rng=named_key(request.rng, str(index)))
        return lambda *args, **kwargs: _call(part, own, inner._replace(args=args, kwargs=kwargs))

    if _is_sequential(layer):
        parts = [injected(index, part) for index, part in enumerate(layer.layers)]
        return nnx.Sequential(*parts)(*request.args, **request.kwargs)
    streams = {"rngs": _streams(injector, request.rng)} if injector.asks("rngs") else {}
    args, kwargs = request.bind(injector, **streams)
    try:
        return layer(*args, **kwargs)
    except TypeError as error:
        if streams and re.search("Rngs|RngStream", str(error)):
            error.add_note("For a plain key as rngs, pass Model(..., inject={'rngs': 'rng'}).")
        raise


def _streams(injector: Injector, rng: jax.Array) -> nnx.Rngs | jax.Array:
    """An `nnx.Rngs`, unless the argument's annotation says that it takes only a key."""
    annotation = str(getattr(injector.named.get("rngs"), "annotation", ""))
    takes_key = re.search("Array|Key|ndarray", annotation) and "Rngs" not in annotation
    return named_key(rng, "/") if takes_key else nnx.Rngs(named_key(rng, "/"))


def _is_sequential(layer: Any) -> bool:
    return isinstance(layer, nnx.Sequential) and type(layer).__call__ is nnx.Sequential.__call__
