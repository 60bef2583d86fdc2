"""Treex, which imports after `adapters.enable_treex()`."""

import numbers
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import treex as tx
from treex import contexts

from adapters._core.added import add_loss, add_metric, collect
from adapters._core.call_config import Flags, Modes
from adapters._core.contract import (
    LayerOutputs,
    ModuleInfo,
    OutputStates,
    WeightOrigin,
    Weights,
    copies,
)
from adapters._core.errors import listing
from adapters._core.injection import Args, Kwargs, Request
from adapters._core.paths import by_path, join, names_of, replace_by_path
from adapters._core.trees import (
    Params,
    States,
    as_key,
    cast_like,
    is_array,
    is_key,
    named_key,
    strong,
)
from adapters.backends._base import Backend
from adapters.backends._layers import (
    Builds,
    Path,
    Recorder,
    half_precision,
    matched,
    nested,
    origins_in,
)
from adapters.backends._modes import pass_modes

_KINDS = {tx.Rng: "rng", tx.LossLog: "losses", tx.MetricLog: "metrics"}
_CASTING = (tx.Linear, tx.Conv, tx.ConvTranspose, tx.Embed)
_NORMS = (tx.BatchNorm, tx.LayerNorm, tx.GroupNorm)


class TreexAdapter(Backend):
    """`params` holds the `Parameter` fields that are not frozen, and `states` the other arrays.

    `Rng` fields are seeded anew for each call. `LossLog` and `MetricLog` fields are reported.
    """

    def __init__(self, module: tx.Module) -> None:
        super().__init__(f"module {type(module).__name__!r}")
        self._module = module.copy()
        self._builds: Builds[tx.Module] = Builds()
        self._built = all(part.initialized for _, part in _modules(self._module))
        self._layers = {join(*path): part for path, part in _modules(module)}
        self._in_eval = {path for path, part in self._layers.items() if not part.training}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._builds.make_again(self._template)

    def to_module(self, params: Params, states: States) -> tx.Module:
        def fill(template: tx.Module) -> tx.Module:
            return _filled(
                self._in_mode(template, self._modes(False)), params, states, jax.random.key(0)
            )

        return fill(self._module) if self._built else self._builds.fill(fill)

    def initial_weights(self) -> Weights | None:
        if not self._built:
            return None
        weights = _read(self._module)
        return nested(weights["params"]), nested(weights["states"])

    def layer_path(self, state_path: str) -> str:
        # FlaxModule and HaikuModule keep each collection in a field of its own.
        collections = ("batch_stats_", "cache_", "state_")
        return join(*("params_" if part in collections else part for part in state_path.split("/")))

    def _forward(self) -> Callable[..., Any]:
        return self._bound_method(self._module)

    def _info(self) -> ModuleInfo:
        return (
            super()
            ._info()
            .replace(origins=self._origins, lends_itself=self._built or bool(self._builds))
        )

    def _origins(self, params: Params) -> dict[str, WeightOrigin]:
        """Ties are found by the layers' identity, as a module may have no arrays until init."""
        found = origins_in(self._layers.items(), by_path(params))
        return {
            path: WeightOrigin(origin.layer, name=origin.name) for path, origin in found.items()
        }

    def _init(self, request: Request) -> OutputStates:
        weights, rng, inputs = self.initial_weights(), request.rng, (request.args, request.kwargs)
        if weights is None:
            module = self._initialized(rng, *inputs)
            self._builds.get(inputs, lambda: _emptied(module))
            # The call that initializes may also have moved states that already had a value.
            before, made = _read(self._module.init(as_key(rng)))["states"], _read(module)
            for path, leaf in made["states"].items():
                if path in before and before[path].shape == leaf.shape:
                    made["states"][path] = before[path].astype(leaf.dtype)
            params = nested(made["params"])
            values, tied = by_path(params), copies(self._origins(params))[0]
            firsts = {path: values[group[0]] for group in tied for path in group}
            weights = replace_by_path(params, firsts), nested(made["states"])
        params, states = weights
        out = self._apply(params, states, request._replace(initializing=False))
        return out._replace(states=states)

    def _apply(self, params: Params, states: States, request: Request) -> OutputStates:
        module = self._prepared(params, states, request)
        known = _read(module)["states"]
        preds = self._call(module, params, request)
        after = _read(module)
        if changed := sorted(known.keys() ^ after["states"].keys()):
            raise ValueError(
                f"{self._label} added or removed the state "
                f"{listing(join(*path) for path in changed)} during a call. "
                "Give each state field an array in __init__, or under `if self.initializing()`."
            )
        for add, logs in ((add_loss, after["losses"]), (add_metric, after["metrics"])):
            for path, value in logs.items():
                add(next(name for name in reversed(path) if not name.isdigit()), value)
        return OutputStates(preds, params, cast_like(nested(after["states"]), states))

    def _layer_outputs(self, params: Params, states: States, request: Request) -> LayerOutputs:
        module = self._prepared(params, states, request)
        calls = _Calls(module)
        with contexts._Context(call_info=calls):
            self._call(module, params, request)
        return calls.outputs()

    def _prepared(self, params: Params, states: States, request: Request) -> tx.Module:
        template, modes = (
            self._template(request),
            self._modes(request.training, params, request.held),
        )
        module = _filled(self._in_mode(template, modes), params, states, request.rng)
        pass_modes([(join(*path), part) for path, part in _modules(module)], modes)
        return module

    def _in_mode(self, template: tx.Module, modes: Modes) -> tx.Module:
        module = template.train(modes.training)
        layers = {join(*path): layer for path, layer in _modules(module)}
        identities = set(map(id, layers.values()))
        for path, layer in layers.items():
            if (mode := modes.of(path)) is not None:  # Treex's own flag is one of these.
                Flags(self._calling, mode, identities).set(layer)
            elif path in self._in_eval:
                layer.eval(inplace=True)
        return module

    def _call(self, module: tx.Module, params: Params, request: Request) -> Any:
        slots = _read(self._template(request))["params"]
        if dtype := half_precision(params, slots, (request.args, request.kwargs)):
            # These layers cast to their dtype, float32 by default, which would undo 16 bits.
            for _, part in _modules(module):
                if isinstance(part, _CASTING + _NORMS) and part.dtype == jnp.float32:
                    part.dtype = jnp.dtype(dtype)
        args, kwargs = request.bind(self._injector)
        with tx.rng_key(named_key(request.rng, "/")):
            return self._method_of(module)(*args, **kwargs)

    def _initialized(self, rng: jax.Array, args: Args, kwargs: Kwargs) -> tx.Module:
        args, kwargs = Request(args, kwargs, True, rng, initializing=True).bind(self._injector)
        inputs, method = tx.Inputs(*args, **kwargs), self._calling.method or "__call__"
        with collect():
            return self._module.train().init(as_key(rng), inputs, method)

    def _template(self, request: Request) -> tx.Module:
        """The module with all its fields and submodules, whatever values they hold."""
        args, kwargs = request.args, request.kwargs

        def build() -> tx.Module:
            made, key = [], jax.random.key(0)
            jax.eval_shape(lambda: made.append(_emptied(self._initialized(key, args, kwargs))))
            return made[0]

        if self._built or self._calling.is_side_call or self._calling.borrower:
            return self._module if self._built else self._builds.latest()
        return self._builds.get((args, kwargs), build)


class _Calls(Recorder):
    """Stands in for Treex's dict of calls by module, since a dataclass module has no hash."""

    def __init__(self, module: tx.Module) -> None:
        super().__init__()
        self._paths = {id(part): join(*path) for path, part in _modules(module)}

    def __contains__(self, module: Any) -> bool:
        return False

    def __setitem__(self, module: Any, call: tuple[Any, Any]) -> None:
        if id(module) in self._paths:
            self.record(self._paths[id(module)], call[1])


def _is_tree(value: Any) -> bool:
    return isinstance(value, tx.Tree | tx.Named)


def _nodes(tree: tx.Tree) -> Iterator[tuple[str, Any, list[tuple[Path, Any]], Any]]:
    """Each field that Treex treats as a pytree: its name, kind, leaves and structure."""
    tree.check_metadata_updates()
    for name, value in list(vars(tree).items()):
        if (field := tree.field_metadata[name]).node:
            leaves, structure = jax.tree.flatten_with_path(value, _is_tree)
            yield name, field.kind, [((name, *names_of(k)), leaf) for k, leaf in leaves], structure


def _modules(tree: tx.Tree, prefix: Path = ()) -> Iterator[tuple[Path, tx.Module]]:
    if isinstance(tree, tx.Module):
        yield prefix, tree
    for _, _, leaves, _ in _nodes(tree):
        for path, leaf in leaves:
            if isinstance(leaf, tx.Tree):
                yield from _modules(leaf, prefix + path)


def _rewrite(tree: tx.Tree, f: Callable[[str, Path, Any], Any], prefix: Path = ()) -> None:
    """Replace each array of `tree`, in place, with `f(role, path, array)`."""

    def one(kind: type, path: Path, leaf: Any) -> Any:
        if isinstance(leaf, tx.Named):
            return tx.Named(leaf.name, one(kind, (*path, leaf.name), leaf.value))
        if isinstance(leaf, tx.Tree):
            _rewrite(leaf, f, path)
        elif is_array(leaf) or isinstance(leaf, numbers.Number | jax.ShapeDtypeStruct):
            role = next((name for cls, name in _KINDS.items() if issubclass(kind, cls)), "states")
            dtype = leaf.dtype if hasattr(leaf, "dtype") else jnp.result_type(leaf)
            trained = issubclass(kind, tx.Parameter) and not getattr(tree, "frozen", False)
            role = "params" if trained and jnp.issubdtype(dtype, jnp.inexact) else role
            return f(role, path, leaf)
        return leaf

    for name, kind, leaves, structure in _nodes(tree):
        vars(tree)[name] = structure.unflatten(one(kind, prefix + p, leaf) for p, leaf in leaves)


def _read(module: tx.Module) -> dict[str, dict[Path, jax.Array]]:
    """A module's arrays, by role and path."""
    found: dict[str, dict[Path, Any]] = {r: {} for r in ("params", "states", *_KINDS.values())}

    def note(role: str, path: Path, leaf: Any) -> Any:
        found[role][path] = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else strong(leaf)
        return leaf

    _rewrite(module, note)
    return found


def _emptied(module: tx.Module) -> tx.Module:
    """A copy with shapes in place of arrays."""

    def shape(role: str, path: Path, leaf: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(jnp.shape(leaf), strong(leaf).dtype)

    module = module.copy()
    _rewrite(module, shape)
    return module


def _filled(module: tx.Module, params: Params, states: States, rng: jax.Array) -> tx.Module:
    """Put weights and keys into a module that nobody else holds."""
    slots = _read(module)
    given = matched("params", params, slots["params"]) | matched("states", states, slots["states"])

    def value(role: str, path: Path, _: Any) -> jax.Array:
        if path in given:
            return jnp.asarray(given[path])
        slot = slots[role][path]
        if role != "rng":
            return jnp.zeros(slot.shape, slot.dtype)
        key = named_key(rng, join(*path))
        if is_key(slot):
            return jax.random.split(key, slot.shape) if slot.shape else key
        return jax.random.bits(key, slot.shape, jnp.uint32)

    _rewrite(module, value)
    return module
