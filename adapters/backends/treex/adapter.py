"""Treex, which imports after `adapters.enable_treex()`."""

import numbers
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import treex as tx

from adapters._core import trees
from adapters._core.added import add_loss, add_metric, collect
from adapters._core.call_config import Modes
from adapters._core.contract import ModuleInfo, OutputStates, WeightOrigin, copies
from adapters._core.errors import listing
from adapters._core.injection import Request
from adapters._core.paths import by_path, join, names_of, replace_by_path
from adapters._core.trees import Params, States, as_key, named_key, strong
from adapters.backends import _layers as shared
from adapters.backends._base import Backend
from adapters.backends._layers import Builds, Layers, Path, matched, nested, origins_in

_NODES = tx.Tree, tx.Named
_KINDS = {tx.Rng: "rng", tx.LossLog: "losses", tx.MetricLog: "metrics"}
# These cast to their dtype, float32 by default, which would undo 16 bits.
_CASTING = tx.Linear, tx.Conv, tx.ConvTranspose, tx.Embed, tx.BatchNorm, tx.LayerNorm, tx.GroupNorm


class TreexAdapter(Backend):
    """`params` holds the `Parameter` fields that are not frozen, and `states` the other arrays.

    `Rng` fields are seeded anew for each call. `LossLog` and `MetricLog` fields are reported.
    """

    def __init__(self, module: tx.Module) -> None:
        super().__init__(f"module {type(module).__name__!r}")
        self._module = module.copy()
        self._layers = _layers(module)
        self._in_eval = {path for path, layer in self._layers if not layer.training}
        if all(layer.initialized for _, layer in self._layers):
            arrays = _read(self._module)
            self._weights = nested(arrays["params"]), nested(arrays["states"])
        self._builds = Builds[tx.Module](self._module if self._weights else None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._builds.make_again(self._template)

    def to_module(self, params: Params, states: States) -> tx.Module:
        modes, rng = self._modes(False), jax.random.key(0)
        return self._builds.fill(lambda form: self._build(form, params, states, modes, rng))

    def layer_path(self, state_path: str) -> str:
        # FlaxModule and HaikuModule keep each collection in a field of its own.
        collections = ("batch_stats_", "cache_", "state_")
        return join(*("params_" if part in collections else part for part in state_path.split("/")))

    def _info(self) -> ModuleInfo:
        return super()._info().replace(origins=self._origins, losses_get_module=bool(self._builds))

    def _origins(self, params: Params) -> dict[str, WeightOrigin]:
        """Ties are found by the layers' identity, as a module may have no arrays until init."""
        found = origins_in(self._layers, by_path(params)).items()
        return {path: WeightOrigin(origin.layer, name=origin.name) for path, origin in found}

    def _init(self, request: Request) -> OutputStates:
        params, states = self.initial_weights() or self._first_weights(request)
        out = self._apply(params, states, request._replace(initializing=False))
        return out._replace(states=states)

    def _first_weights(self, request: Request) -> tuple[Params, States]:
        module = self._initialized(request)
        self._builds.get(self._calling, request, lambda: _emptied(module))
        # The call that initializes may also have moved states that already had a value.
        before, made = _read(self._module.init(as_key(request.rng)))["states"], _read(module)
        for path, leaf in made["states"].items():
            if path in before and before[path].shape == leaf.shape:
                made["states"][path] = before[path].astype(leaf.dtype)
        params = nested(made["params"])
        values, tied = by_path(params), copies(self._origins(params))[0]
        firsts = {path: values[group[0]] for group in tied for path in group}
        return replace_by_path(params, firsts), nested(made["states"])

    def _apply(self, params: Params, states: States, request: Request) -> OutputStates:
        template = self._template(request)
        modes = self._modes(request.training, params, request.held)
        module = self._build(template, params, states, modes, request.rng)
        shared.pass_modes(layers := _layers(module), modes)
        shared.watch(layers, request.record)
        dtype = shared.half_precision(params, _read(template)["params"], request)
        for _, layer in layers if dtype else ():
            if isinstance(layer, _CASTING) and layer.dtype == jnp.float32:
                layer.dtype = jnp.dtype(dtype)
        known, (args, kwargs) = _read(module)["states"], request.bind(self._injector)
        with tx.rng_key(named_key(request.rng, "/")):
            preds = self._method_of(module)(*args, **kwargs)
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
        return OutputStates(preds, params, trees.cast_like(nested(after["states"]), states))

    def _build(self, form: Any, params: Params, states: States, modes: Modes, rng: Any) -> Any:
        """A new module in these modes, which holds the weights and keys of its own."""
        module = form.train(modes.training)
        for path, layer in _layers(module):
            if modes.of(path) is None and path in self._in_eval:
                layer.eval(inplace=True)
        shared.set_flags(_layers(module), modes)  # Treex's own flag is one of these.
        slots = _read(module)
        given = matched("params", params, slots["params"])
        given |= matched("states", states, slots["states"])

        def value(role: str, path: Path, _: Any) -> jax.Array:
            if path in given:
                return jnp.asarray(given[path])
            slot = slots[role][path]
            if role != "rng":
                return jnp.zeros(slot.shape, slot.dtype)
            key = named_key(rng, join(*path))
            if trees.is_key(slot):
                return jax.random.split(key, slot.shape) if slot.shape else key
            return jax.random.bits(key, slot.shape, jnp.uint32)

        _rewrite(module, value)
        return module

    def _initialized(self, request: Request) -> tx.Module:
        args, kwargs = request._replace(training=True, initializing=True).bind(self._injector)
        inputs, method = tx.Inputs(*args, **kwargs), self._calling.method or "__call__"
        with collect():
            return self._module.train().init(as_key(request.rng), inputs, method)

    def _template(self, request: Request) -> tx.Module:
        """The module with all its fields and submodules, whatever values they hold."""

        def build() -> tx.Module:
            made, keyed = [], request._replace(rng=jax.random.key(0))
            jax.eval_shape(lambda: made.append(_emptied(self._initialized(keyed))))
            return made[0]

        return self._builds.get(self._calling, request, build)


def _nodes(tree: tx.Tree) -> Iterator[tuple[str, Any, list[tuple[Path, Any]], Any]]:
    """Each field that Treex treats as a pytree: its name, kind, leaves and structure."""
    tree.check_metadata_updates()
    for name, value in list(vars(tree).items()):
        if (field := tree.field_metadata[name]).node:
            leaves, structure = jax.tree.flatten_with_path(value, lambda v: isinstance(v, _NODES))
            yield name, field.kind, [((name, *names_of(k)), leaf) for k, leaf in leaves], structure


def _layers(tree: tx.Tree, place: str = "") -> Layers:
    found = [(place, tree)] if isinstance(tree, tx.Module) else []
    for _, _, leaves, _ in _nodes(tree):
        for path, leaf in leaves:
            found += _layers(leaf, join(place, *path)) if isinstance(leaf, tx.Tree) else []
    return found


def _rewrite(tree: tx.Tree, f: Callable[[str, Path, Any], Any], prefix: Path = ()) -> None:
    """Replace each array of `tree`, in place, with `f(role, path, array)`."""

    def one(kind: type, path: Path, leaf: Any) -> Any:
        if isinstance(leaf, tx.Named):
            return tx.Named(leaf.name, one(kind, (*path, leaf.name), leaf.value))
        if isinstance(leaf, tx.Tree):
            _rewrite(leaf, f, path)
        elif trees.is_weight(leaf) or isinstance(leaf, numbers.Number):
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
        found[role][path] = leaf if trees.is_abstract(leaf) else strong(leaf)
        return leaf

    _rewrite(module, note)
    return found


def _emptied(module: tx.Module) -> tx.Module:
    """A copy with shapes in place of arrays."""
    _rewrite(module := module.copy(), lambda role, path, leaf: trees.shapes_of(strong(leaf)))
    return module
