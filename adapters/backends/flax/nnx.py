"""Flax NNX."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.linen import fp8_ops
from jax.extend.core import JaxprEqn

from adapters._core import compat
from adapters._core.added import add_loss, collect
from adapters._core.call_config import (
    MODULE_NAMES,
    CallConfig,
    Flags,
    Modes,
    is_loss_name,
    may_take_key,
    parts,
)
from adapters._core.compat import bridge_attributes, bridge_streams
from adapters._core.contract import LayerOutputs, ModuleInfo, OutputStates, WeightOrigin, Weights
from adapters._core.errors import listing, refuse
from adapters._core.injection import Injector, Request, name_of
from adapters._core.paths import join
from adapters._core.trees import (
    Params,
    Preds,
    PyTree,
    States,
    cast_like,
    is_abstract,
    is_array,
    is_float,
    is_inexact,
    named_key,
    strong,
    with_zeros,
)
from adapters._jaxpr.analysis import flow, union
from adapters.backends._base import Backend
from adapters.backends._layers import Recorder, grew, intercept, is_mixed, nested, run_in_float32
from adapters.backends._modes import pass_modes
from adapters.backends.flax import linen, sharding

Layers = list[tuple[str, nnx.Module]]

_VIEW_FLAGS = ("deterministic", "use_running_average")


def layers_of(module: nnx.Module, place: str = "") -> Layers:
    """A module and all within it by path, each before its own layers."""
    found = sorted(nnx.iter_graph(module), key=lambda item: len(item[0]))
    return [(join(place, *path), node) for path, node in found if isinstance(node, nnx.Module)]


def set_modes(layers: Layers, modes: Modes) -> None:
    """Put the layers of a module that nobody else holds in their modes, in each of NNX's ways."""
    wanted = [(layer, modes.of(path)) for path, layer in layers]
    # `train()` also reaches the frozen layers within, whose attributes are put back at the end.
    kept = [(layer, parts(layer)) for layer, mode in wanted if mode is None]
    identities = {id(layer) for _, layer in layers}
    for place, (layer, mode) in enumerate(wanted):
        training = mode is not False
        own = {n: v for n, v in parts(layer).items() if not str(n).startswith("_pytree__")}
        Flags(modes.calling, training, identities).set(layer, own)
        if hasattr(type(layer), "set_view"):
            _set_view(layer, modes, training)
        if own.get("decode", False) is None:  # Attention refuses to run until it is told.
            layer.decode = False
        if place == 0 or (modes.training and not training):
            # Through the class, in case a flag called `train` hides the method.
            (type(layer).train if training else type(layer).eval)(layer)
    for layer, before in kept:
        vars(layer).update({name: value for name, value in before.items() if value is not None})


def _set_view(layer: nnx.Module, modes: Modes, training: bool) -> None:
    parameters = inspect.signature(layer.set_view).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    flags = {n: modes.calling.flag(n, training) for n in (*parameters, *_VIEW_FLAGS * takes_any)}
    layer.set_view(**{name: value for name, value in flags.items() if value is not None})


def open_bridges(layers: Layers, modes: Modes, rng: jax.Array) -> None:
    """Give each linen module inside an NNX one the mode, a key and mutable collections."""
    for path, layer in layers:
        if isinstance(layer, nnx.bridge.ToNNX):
            inner, rngs = bridge_attributes(layer)
            setattr(layer, inner, linen.in_mode(getattr(layer, inner), modes, path))
            intercept(layer, functools.partial(_through_bridge, modes, path))
            if getattr(layer, rngs) is None:
                setattr(layer, rngs, nnx.data(nnx.Rngs(named_key(rng, path))))


def _through_bridge(
    modes: Modes,
    path: str,
    layer: Any,
    call: Callable[..., Any],
    /,
    *args: PyTree,
    **kwargs: PyTree,
) -> Any:
    if kwargs.get("mutable") is None:
        kwargs["mutable"] = linen.mutable(modes.of(path) is not False)
    kwargs["rngs"] = bridge_streams(layer, kwargs.get("rngs"))
    with linen.intercepted(modes, path):
        return call(layer, *args, **kwargs)


@contextlib.contextmanager
def made_in_mode(bridge: Any, modes: Modes, path: str) -> Iterator[None]:
    """Set the modes of the NNX module that a `ToLinen` makes anew in each call."""
    make = bridge.nnx_class

    def make_in_mode(*args: Any, **kwargs: Any) -> nnx.Module:
        module = make(*args, **kwargs)
        set_modes(layers_of(module, path), modes)
        return module

    object.__setattr__(bridge, "nnx_class", make_in_mode)
    try:
        yield
    finally:
        object.__setattr__(bridge, "nnx_class", make)


Path = tuple[Any, ...]
NOT_CARRIED = (nnx.RngState, nnx.Intermediate, nnx.Perturbation)


def is_loss(variable: Any) -> bool:
    """Whether a variable's class is called `Loss`, `KLLoss` or the like, as NNX has none."""
    return is_loss_name(type(variable).__name__)


def report_loss(path: Path, before: PyTree, after: PyTree) -> None:
    """Add what a call assigned to a loss variable, or sowed into it."""
    old = jax.tree.leaves(before)
    sown = isinstance(before, tuple) and isinstance(after, tuple)
    for value in jax.tree.leaves(after)[len(old) * sown :]:
        if not any(value is leaf for leaf in old):
            add_loss(str(path[-1]), value)


def check_new_variables(
    label: str,
    calling: CallConfig,
    module: nnx.Module,
    made: Mapping[Path, Any],
    call: Callable[[nnx.Module], PyTree],
) -> None:
    """Refuse the variables that a call made, if a second `call` of the module would read them."""
    for path, variable in made.items():
        if isinstance(variable, NOT_CARRIED):
            continue
        afresh = f"{label} made {join(*path)!r} during a call, so each step would start it afresh."
        fix = "Make it in __init__, or call the module once before wrapping it."
        if isinstance(variable, nnx.Param | nnx.BatchStat):
            raise ValueError(f"{afresh} {fix}")
        if "lost_state" not in calling.allow and _is_read(module, path, call):
            refuse("lost_state", calling.allow, f"{afresh} {fix}")


def _is_read(module: nnx.Module, path: Path, call: Callable[[nnx.Module], PyTree]) -> bool:
    graphdef, state = nnx.split(module)
    variables = dict(nnx.to_flat_state(state))

    def again(variable: Any) -> PyTree:
        other = nnx.merge(graphdef, nnx.from_flat_state(variables | {path: variable}), copy=True)
        with collect() as added:
            preds = call(other)
        after = nnx.to_flat_state(nnx.state(other))
        # A counter reads itself, while `sow` only keeps what it had.
        own = [v for p, v in after if p == path and not isinstance(value_of(v), tuple)]
        return preds, added, own, [v for _, v in after if is_loss(v)]

    jaxpr = jax.make_jaxpr(again)(variables[path])
    return any(flow(jaxpr, [1] * len(jaxpr.in_avals)))


def value_of(variable: Any) -> Any:
    """The value of a variable as it is stored, or an attribute that is a bare array."""
    return compat.raw_value(variable) if isinstance(variable, nnx.Variable) else variable


def refuse_untrained_loss(label: str, calling: CallConfig, path: Path) -> None:
    """Refuse a value that is called a loss, and that was sown where no loss can read it."""
    if is_loss_name(str(path[-1])) and calling.borrower is None:
        refuse(
            "lost_state",
            calling.allow,
            f"{label} keeps {join(*path)!r} in a variable that is not added to the loss. Give that "
            "a class called Loss, or call adapters.add_loss. To log it only, call "
            "adapters.add_metric.",
        )


def acting_as_weights(
    bare: Mapping[Path, jax.Array], call: Callable[[dict[Path, jax.Array]], tuple[PyTree, PyTree]]
) -> list[Path]:
    """The bare arrays that a gradient would reach, and that the module itself never changes.

    `call` gives the module's outputs for values of these arrays, and their values afterwards.
    """

    def traced(values: list[jax.Array]) -> PyTree:
        with collect() as added:
            preds, after = call(dict(zip(bare, values, strict=True)))
        return [after[path] for path in bare], preds, added.losses

    def differentiable(equation: JaxprEqn, marks: list[int]) -> int | None:
        stops = equation.primitive.name == "stop_gradient"
        return 0 if stops or not any(is_float(v.aval) for v in equation.outvars) else None

    jaxpr = jax.make_jaxpr(traced)(list(bare.values())).jaxpr
    read = union(flow(jaxpr, [1 << i for i in range(len(bare))], differentiable)[len(bare) :])
    same = [new is old for new, old in zip(jaxpr.outvars, jaxpr.invars, strict=False)]
    return [path for i, path in enumerate(bare) if same[i] and read >> i & 1]


_NAMES = (*MODULE_NAMES, "rngs")
_KINDS: tuple[compat.VariableKind, ...] = ("hijax", "ref")


class NNXAdapter(Backend):
    """`params` holds each `nnx.Param`, and `states` the other variables, as nested dicts.

    Random streams are in neither: each call keys them anew from its `rng`.
    """

    def __init__(self, module: nnx.Module) -> None:
        super().__init__(f"module {type(module).__name__!r}")
        own = {path: v for path, v in nnx.iter_graph(module) if isinstance(v, nnx.Variable)}
        self._held = {join(*p): WeightOrigin(v) for p, v in own.items() if isinstance(v, nnx.Param)}
        self._aliases = _aliases(module, self._held)
        # Hijax and reference variables are changed in place, so calls work on ordinary ones.
        self._kinds = {kind: {p for p in own if compat.is_of_kind(own[p], kind)} for kind in _KINDS}
        module = self._with_kinds(module, False)
        self._module = nnx.clone(module)
        self._graphdef, state = nnx.split(self._module)
        self._variables = dict(nnx.to_flat_state(state))
        self._params: dict[Path, Any] = {}
        self._states: dict[Path, Any] = {}
        for path, variable in self._variables.items():
            leaves = jax.tree.leaves(variable)
            numeric = leaves and all(map(_numeric, leaves))
            if isinstance(variable, NOT_CARRIED) or not numeric:
                continue
            inexact = all(is_inexact(strong(leaf)) for leaf in leaves)
            trains = inexact and isinstance(variable, nnx.Param)
            weights = self._params if trains else self._states
            weights[path] = jax.tree.map(strong, value_of(variable))
        self._bare = [p for p, v in self._variables.items() if is_array(v) and is_float(v)]
        self._axes, self._axis_rules = sharding.nnx_metadata(own), sharding.AxisRules()

    def to_module(self, params: Params, states: States) -> nnx.Module:
        module = self._build(self._flat(params, states), jax.random.key(0))
        set_modes(layers_of(module), Modes(self._calling, False))
        return self._with_kinds(module, True)

    def initial_weights(self) -> Weights | None:
        return None if self._trains_bare_arrays else self._known_weights()

    def input_signature(self) -> inspect.Signature:
        return self._injector.inputs(_NAMES)

    @property
    def _trains_bare_arrays(self) -> bool:
        """A module with no `Param` at all was written for `jax.grad`, which takes any array."""
        return self._calling.optimized and bool(self._bare) and not self._held

    def _forward(self) -> Callable[..., Any]:
        return self._bound_method(self._module)

    def _info(self) -> ModuleInfo:
        kinds = {path: type(self._variables[path]).__name__ for path in self._states}
        scales = {join(*p) for p, kind in kinds.items() if kind == fp8_ops.OVERWRITE_WITH_GRADIENT}
        return sharding.of_nnx(super()._info(), self._axes, self._axis_rules).replace(
            known_weights=self._known_weights,
            origins=lambda params: self._held | self._aliases,
            missing_in_version1=tuple(join(*p) for paths in self._kinds.values() for p in paths),
            is_overwritten=scales.__contains__,
        )

    def _known_weights(self) -> Weights:
        return nested(self._params), nested(self._states)

    def _init(self, request: Request) -> OutputStates:
        values = {p: with_zeros(v) for p, v in (self._params | self._states).items()}
        trained = list(self._params)
        if self._trains_bare_arrays:
            modes, training = self._modes(True), request._replace(training=True)
            bare = {path: values[path] for path in self._bare}
            trained = acting_as_weights(bare, lambda new: self._run(values | new, modes, training))
        params = {path: values[path] for path in trained}
        states = {path: values[path] for path in self._states if path not in params}
        preds, _ = self._run(values, self._modes(False), request)
        return OutputStates(preds, nested(params), nested(states))

    def _apply(self, params: Params, states: States, request: Request) -> OutputStates:
        values, modes = (
            self._flat(params, states),
            self._modes(request.training, params, request.held),
        )
        preds, after = self._run(values, modes, request, mixed=is_mixed(params, states))
        new = {path: value for path, value in after.items() if _at(states, path) is not None}
        return OutputStates(preds, params, nested(new))

    def _layer_outputs(self, params: Params, states: States, request: Request) -> LayerOutputs:
        recorder, module = Recorder(), self._build(self._flat(params, states), request.rng)
        self._prepare(module, self._modes(False), request.rng)
        for path, layer in layers_of(module):
            if not _is_sequential(layer):
                recorder.watch(path, layer)
        recorder.record("", _call(self._method_of(module), self._injector, request))
        return recorder.outputs()

    def _with_kinds(self, module: nnx.Module, wanted: bool) -> nnx.Module:
        """The module with its hijax and reference variables as such, or as ordinary ones."""
        for kind, paths in self._kinds.items():
            if paths:
                module = compat.with_kind(nnx, module, kind, wanted, paths)
        return module

    def _flat(self, params: Params, states: States) -> dict[Path, Any]:
        found = {p: (_at(params, p), _at(states, p)) for p in (*self._params, *self._states)}
        if missing := [join(*p) for p, (a, b) in found.items() if a is None and b is None]:
            raise ValueError(
                f"The given params and states of {self._label} lack {listing(missing)}."
            )
        return {path: state if param is None else param for path, (param, state) in found.items()}

    def _build(self, values: dict[Path, Any], rng: jax.Array) -> nnx.Module:
        """A new module that shares no variable with any other."""
        variables = {}
        for path, variable in self._variables.items():
            if path in values:
                value = values[path]
            elif isinstance(variable, nnx.RngKey):
                value = jax.random.split(named_key(rng, join(*path)), value_of(variable).shape)
            elif isinstance(variable, nnx.RngCount):
                value = jnp.zeros(value_of(variable).shape, value_of(variable).dtype)
            else:
                value = value_of(variable)
            structure = jax.tree.structure(variable)
            variables[path] = jax.tree.unflatten(structure, jax.tree.leaves(value))
        return nnx.merge(self._graphdef, nnx.from_flat_state(variables), copy=True)

    def _prepare(
        self, module: nnx.Module, modes: Modes, rng: jax.Array, mixed: bool = False
    ) -> None:
        layers = layers_of(module)
        set_modes(layers, modes)
        open_bridges(layers, modes, rng)
        pass_modes(layers, modes)
        if mixed:
            run_in_float32(layers, nnx.BatchNorm)

    def _run(
        self, values: dict[Path, Any], modes: Modes, request: Request, mixed: bool = False
    ) -> tuple[Preds, dict[Path, Any]]:
        """The output of one call, and the states after it, without whatever it sowed."""

        def call(module: nnx.Module) -> Preds:
            return _call(self._method_of(module), self._injector, request)

        with compat.ordinary_variables(nnx), self._axis_rules.entered():
            module = self._build(values, request.rng)
            self._prepare(module, modes, request.rng, mixed)
            preds = call(module)
            after = dict(nnx.to_flat_state(nnx.state(module)))
            made = {p: v for p, v in after.items() if p not in self._variables and not is_loss(v)}
            check_new_variables(self._label, self._calling, module, made, call)
        carried = {path: values[path] for path in self._states}
        for path, variable in after.items():
            if is_loss(variable):
                report_loss(path, values.get(path), value_of(variable))
            elif path in carried and not grew(values[path], value_of(variable)):
                carried[path] = cast_like(value_of(variable), values[path])
            elif modes.training and path not in self._params:
                refuse_untrained_loss(self._label, self._calling, path)
        return preds, carried


def _aliases(module: nnx.Module, held: dict[str, WeightOrigin]) -> dict[str, WeightOrigin]:
    """The further paths of shared params, which NNX lists at their first path alone."""
    found: dict[str, WeightOrigin] = {}
    for first, *others in nnx.find_duplicates(module):
        start = join(*first) + "/"
        within = {p: origin for p, origin in (held | found).items() if (p + "/").startswith(start)}
        for other in others:
            found |= {join(*other, path[len(start) :]): origin for path, origin in within.items()}
    return found


def _call(layer: Any, injector: Injector, request: Request) -> Preds:
    """Call a layer with what it asks for. A `Sequential` is opened, to see what its layers ask."""

    def injected(index: int, part: Any) -> Callable[..., Preds]:
        own = Injector(part, f"layer {name_of(part)!r}")
        asks = any(map(own.asks, _NAMES)) or any(map(may_take_key, own.named.values()))
        if not (_is_sequential(part) or asks):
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
            error.add_note(
                "If rngs should be a plain key, pass Model(..., inject={'rngs': 'rng'})."
            )
        raise


def _streams(injector: Injector, rng: jax.Array) -> nnx.Rngs | jax.Array:
    """An `nnx.Rngs`, unless the argument's annotation says that it takes only a key."""
    key = named_key(rng, "/")
    annotation = str(getattr(injector.named.get("rngs"), "annotation", ""))
    takes_key = re.search("Array|Key|ndarray", annotation) and "Rngs" not in annotation
    return key if takes_key else nnx.Rngs(key)


def _is_sequential(layer: Any) -> bool:
    return isinstance(layer, nnx.Sequential) and type(layer).__call__ is nnx.Sequential.__call__


def _numeric(leaf: Any) -> bool:
    is_number = isinstance(leaf, bool | int | float | complex | jnp.generic)
    return is_number or is_array(leaf) or is_abstract(leaf)


def _at(tree: PyTree, path: Path) -> Any:
    for key in path:
        if tree is None or key not in tree:
            return None
        tree = tree[key]
    return tree
