"""Deep copies and pickles of models, ensembles and estimators.

A pickle is one call of `open_pickle_v3` on an inner pickle. That holds the user's own objects, the
bytes of a save, and calls of our public names and of those in `FORMAT`. Every later release must
open it, so these are the format: this module's name and that function's, the keys of `FORMAT` with
the arguments or attributes that each takes, and the attributes of our public classes.
"""

# ruff: noqa: SLF001

import copy
import functools
import importlib
import inspect
import io
import pickle
import pkgutil
import sys
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import jax

from adapters._core import devices
from adapters._core.call_config import CallConfig, MatchedNames
from adapters._core.contract import Adapter, BoundModule, WeightOrigin
from adapters._core.foreign import is_foreign
from adapters._core.paths import map_by_path
from adapters._core.registry import adapt_with
from adapters._core.trees import Params, States, shapes_of, with_zeros
from adapters._core.wrapper import ByKeyword, Preset, with_calling
from adapters._runtime.config import ModelConfig
from adapters._runtime.engine import Engine
from adapters._runtime.initialize import StartingWeights
from adapters._saving import archive, model_state
from adapters._scoring.terms import Measurable
from adapters._sharding import placement
from adapters._wrappers.call_options import Checked
from adapters._wrappers.chain import BoundChain, Chain
from adapters._wrappers.lora.adapter import Lora, Tuned
from adapters.callbacks._history import Finished
from adapters.nn._layers import LECUN_NORMAL, UNIT_ROWS

try:
    from cloudpickle import Pickler as BasePickler
except ImportError:  # Then lambdas and local functions do not pickle.
    from pickle import Pickler as BasePickler

Fields = dict[str, Any]

_PACKAGES = [f"adapters{part}" for part in ("", ".nn", ".losses", ".metrics", ".callbacks")]
_REMEMBERED = (
    "columns",
    "passes",
    "directions",
    "origin",
    "chosen_hyperparams",
    "left_hyperparams",
)
"""What an engine has learned from its data, beside the state and the sample."""
_CALL_FIELDS = (
    *("method", "args", "keywords", "inject", "inference"),
    *("optimized", "for_losses", "own_seeds", "place"),
)
_ARGUMENTS = {
    **{name: f"_{name}" for name in ("gamma", "alpha", "delta", "log_input", "k", "threshold")},
    **{name: f"_{name}" for name in ("average", "multi_label", "curve", "reduce", "method")},
    **{"fn": "_f", "label_smoothing": "_smoothing", "paths": "_patterns"},
    **{"num_thresholds": "_bins", "class_aggregation": "_aggregation"},
}
"""The attribute in which a loss or metric keeps each argument, as it also did in version 2."""


class Picklable:
    """Pickles in our format. Copies do not go through that, and so stay cheap."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return open_pickle_v3, (Pickler.dumps(self),)

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        other.__setstate__(self.__getstate__())
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        other = memo[id(self)] = object.__new__(type(self))
        other.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return other

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state)


@devices.set_aside()
def copy_engine(engine: Engine, memo: dict[int, Any]) -> Engine:
    """A new engine. It shares the module and the arrays, which are replaced but never changed."""
    options = vars(engine.config)
    # We never write on Keras's objects, and few of them can copy themselves.
    memo.update({id(part): part for part in jax.tree.leaves(options) if is_foreign(part)})
    other = Engine(copy.deepcopy(engine.config, memo), engine.start, engine.placement)
    if engine.built:
        other.adopt(engine.state.share(), engine.sample)
        other.state.initially_nonfinite = engine.state.initially_nonfinite
    vars(other).update(copy.deepcopy({name: getattr(engine, name) for name in _REMEMBERED}, memo))
    return other


# Writing


class Pickler(BasePickler):
    """Writes each of our objects as the call that makes it again."""

    @classmethod
    def dumps(cls, obj: Any) -> bytes:
        cls(file := io.BytesIO(), protocol=5).dump(obj)
        return file.getvalue()

    def persistent_id(self, obj: Any) -> str | None:
        if not isinstance(obj, type | types.FunctionType) or not _is_ours(obj):
            return None
        return next((key for key, own in FORMAT.items() if own is obj), None) or _public_name(obj)

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Picklable):
            return object.__new__, (type(obj),), obj.__getstate__(), None, None, set_state
        if isinstance(obj, Measurable) and "_f" in vars(obj) and not hasattr(obj, "__setstate__"):
            return object.__new__, (type(obj),), _arguments(obj), None, None, _init_from
        if isinstance(obj, types.MethodType) and isinstance(cls := obj.__self__, type):
            # cloudpickle would write bytecode, which no other Python runs. Keras pickles so.
            is_named = getattr(cls, obj.__name__, None) == obj
            if is_named and cls.__module__.startswith("keras."):
                return getattr, (cls, obj.__name__)
        if isinstance(obj, Engine):
            return dict, (_describe(obj),)
        if _is_ours(type(obj)) and (call := self.call_for(type(obj).__name__, obj)):
            return call[0], call[1:]
        return getattr(super(), "reducer_override", lambda obj: NotImplemented)(obj)

    def call_for(self, kind: str, own: Any) -> tuple[Any, ...] | None:
        """A function and its arguments. Classes go by name, so that no framework is imported."""
        call = call_fields(getattr(own, "_calling", None))
        match kind:
            case "ModuleAdapter" | "PytreeAdapter":
                return adapter_of, own._module, call
            case "FunctionAdapter":
                return adapter_of, own._f, call, own._params, own._states
            case "PairAdapter":
                return adapter_of, (own._make, own._f), call
            case "TreexAdapter":
                return treex_adapter, own._module, dict(own._layers), call
            case "HaikuAdapter":
                return haiku_adapter, own._f, call
            case "LinenAdapter":
                params, states = own._weights or (None, None)
                variables = {**(states or {}), **({} if params is None else {"params": params})}
                return flax_adapter, own._module, variables, own._axis_rules._rules, call
            case "NNXAdapter":
                module = own._with_kinds(own._module, True)
                return flax_adapter, module, None, own._axis_rules._rules, call
            case "EquinoxAdapter":
                parts = own._rest, *own._weights, own._indices
                return equinox_adapter, *parts, own._is_pair, own._batched, call
            case "KerasAdapter":
                chosen, ties = own.__getstate__()["chosen"], own._original.__getstate__()
                return keras_adapter, own._model, chosen, ties, call
            case "TorchAdapter":
                ties = {path: origin.weight for path, origin in own._weight_origins.items()}
                return torch_adapter, own._module, own._weights, own._frozen, ties, call
            case "KerasOptimizer" | "ModelsOptimizer":
                weights = own._keras_paths, own._undecayed, own._undecayed_names, own._overwritten
                return keras_optimizer, own.unbuilt, own.scales_loss, *weights, own._trained
            case "Lora":
                return lora_of, own.inner, own._paths, own._train, own._rank, own._alpha, own._given
            case "Chain":
                return chain_of, own.stages, own._firsts, call
            case "ByKeyword":
                return by_keyword, own.inner, call
            case "Preset":
                return Preset, own.inner, *own._given
            case "Checked":
                return Checked, own.inner
        return None


def _is_ours(obj: Any) -> bool:
    return str(obj.__module__).startswith("adapters.")


def _public_name(obj: Any) -> str | None:
    """The name under which users import a class or function, or the class of a method."""
    head = obj.__qualname__.partition(".")[0]
    own = getattr(sys.modules.get(obj.__module__), head, None)
    for package in filter(None, map(sys.modules.get, [*_PACKAGES, "adapters.sklearn"])):
        if head in package.__all__ and getattr(package, head) is own:
            return None if "<" in obj.__qualname__ else f"{package.__name__}:{obj.__qualname__}"
    return None


def call_fields(calling: Any) -> Fields:
    """What the user chose of a `CallConfig`."""
    return {name: value for name in _CALL_FIELDS if (value := getattr(calling, name, None))}


def _arguments(scorer: Any) -> tuple[type, Fields, Fields]:
    """The public class of a loss or metric, the arguments of that, and its other attributes."""
    base = next(cls for cls in type(scorer).__mro__ if _is_ours(cls) and _public_name(cls))
    others, names = dict(scorer.__getstate__()), inspect.signature(base).parameters
    given = {n: others.pop(own) for n, own in _ARGUMENTS.items() if n in names and own in others}
    given |= {
        n: getattr(scorer._label_kind, n) for n in ("from_logits", "ignore_label") if n in names
    }
    return base, given, {n: v for n, v in others.items() if n not in ("_f", "_label_kind")}


def _describe(engine: Engine) -> Fields:
    start = engine.start.released() if engine.built else engine.start
    return {
        "start": tuple(start),
        "options": vars(engine.config),
        "placement": engine.placement,
        "fill": _saved(engine) if engine.built else None,
        "remembered": {name: getattr(engine, name) for name in _REMEMBERED},
    }


def _saved(engine: Engine) -> functools.partial[None]:
    """What gives another engine this one's state. Any one process can write it, without Orbax."""
    state, names = engine.state.share(), engine.state.frozen
    arrays, meta = model_state.snapshot(engine, state.replace(mean_weights=None))
    if not all(a.is_fully_addressable or a.is_fully_replicated for a in arrays.values()):
        raise ValueError(
            "The model's arrays are split across processes, so none of those can pickle it. "
            "Call model.save(path) in all of them."
        )
    # Frozen weights stay out of the save: the module and the average may hold the same arrays.
    entries = {n: archive.describe(n, arrays[n]) for n in names if n.startswith("params/")}
    frozen = map_by_path(lambda n, a: a if n in entries else shapes_of(a), state.params, "params")
    rest, omitted = archive.omit(arrays, entries)
    rest = {n: a if a.is_fully_replicated else jax.device_get(a) for n, a in rest.items()}
    saved = archive.Snapshot(rest, {**meta, **omitted}).to_bytes()
    others = engine.mean_weights(), engine.state.initially_nonfinite
    return functools.partial(_load, saved, frozen if entries else None, *others)


# Reading


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, name: str) -> Any:
        return FORMAT[name] if name in FORMAT else pkgutil.resolve_name(name)


def open_pickle_v3(data: bytes) -> Any:
    """Users' files name this function. Never move or rename it."""
    return _Unpickler(io.BytesIO(data)).load()


def set_state(obj: Picklable, state: Any) -> None:
    """Make a model's engine last, since its loss or `preprocess` may read its attributes."""
    if isinstance(state, dict) and isinstance(parts := state.get("_engine"), dict):
        vars(obj).update({name: value for name, value in state.items() if name != "_engine"})
        if "made" not in parts:  # Several handles may share it.
            parts["made"] = _engine_from(parts)
        state["_engine"] = parts["made"]
    obj.__setstate__(state)


@devices.set_aside()
def _engine_from(parts: Fields) -> Engine:
    (adapter, params, states), options = parts["start"], parts["options"]
    start = StartingWeights(with_calling(adapter, seen=MatchedNames()), params, states)
    compiled = {name: adapter._info().compiled.get(name) for name in options["inherited"]}
    engine = Engine(ModelConfig(None).replace(**compiled | options), start, parts["placement"])
    if parts["fill"] is not None:
        parts["fill"](engine)
    vars(engine).update(parts["remembered"])
    return engine


def _load(saved: bytes, frozen: Params, means: Fields, infinite: Any, engine: Engine) -> None:
    start = engine.start
    engine.configure(start.given(with_zeros(frozen), None))
    model_state.take(engine, archive.Saved(Path("<pickle>"), model_state.MODEL_META, saved))
    engine.configure(start)
    engine.set_mean_weights(means)
    engine.state.initially_nonfinite = infinite


def _init_from(scorer: Any, state: tuple[Any, Fields, Fields]) -> None:
    base, arguments, others = state
    vars(scorer).update(others)  # The base may read a subclass's attributes, and overwrite them.
    base.__init__(scorer, **arguments)
    vars(scorer).update(others)


def adapter_of(module: Any, call: Fields, params: Params = None, states: States = None) -> Any:
    return StartingWeights(adapt_with(module, **call)).given(params, states).adapter


def treex_adapter(module: Any, layers: Fields, call: Fields) -> Adapter:
    """Only the user's own root, and not our copy of it, shows which layers are shared."""
    is_tied = len(set(map(id, layers.values()))) < len(layers)
    return adapter_of(layers[""] if is_tied else module, call)


def haiku_adapter(f: Any, call: Fields) -> Adapter:
    return adapter_of(pkgutil.resolve_name("adapters:HaikuAdapter")(f), call)


def flax_adapter(module: Any, variables: Fields | None, axis_rules: Any, call: Fields) -> Adapter:
    with importlib.import_module("flax.linen").logical_axis_rules(axis_rules):
        return adapter_of(module.bind(variables) if variables else module, call)


def equinox_adapter(*parts: Any) -> Adapter:
    rest, params, states, indices, is_pair, batched, call = parts
    eqx = importlib.import_module("equinox")
    module = eqx.combine(rest) if params is None else eqx.combine(params, rest)
    values = {index.marker: states[path] for path, index in indices.items()}
    for index in jax.tree.leaves(module, lambda node: isinstance(node, eqx.nn.StateIndex)):
        if isinstance(index, eqx.nn.StateIndex):  # Where eqx.nn.State looks for its value.
            object.__setattr__(index, "init", values[index.marker])
    module = (module, eqx.nn.State(module)) if is_pair else module
    return adapter_of(pkgutil.resolve_name("adapters:EquinoxAdapter")(module, batched), call)


def keras_adapter(model: Any, chosen: set[str], ties: Mapping[str, str], call: Fields) -> Adapter:
    """Paths hold the names that the user has `chosen`, which are told by being interned."""
    for layer in pkgutil.resolve_name("adapters.backends.keras.private_api:layers_of")(model):
        layer.name = sys.intern(layer.name) if layer.name in chosen else f"_{layer.name}"[1:]
    adapter = adapter_of(model, call)
    adapter._original.__setstate__(ties)
    return adapter


def torch_adapter(module: Any, weights: Any, frozen: Any, ties: Fields, call: Fields) -> Adapter:
    """The module's own weights are on the meta device. `ties` has an object for each weight."""
    adapter: Any = adapt_with(module)
    adapter._weights, adapter._frozen, adapter._originals = weights, frozen, {}
    adapter._weight_origins = {path: WeightOrigin(weight) for path, weight in ties.items()}
    return with_calling(adapter, **call)


def keras_optimizer(unbuilt: Any, scales_loss: bool, *of_weights: Any) -> Any:
    own = pkgutil.resolve_name("adapters.backends.keras.optimizer:KerasOptimizer")(unbuilt, {})
    own._keras_paths, own._undecayed, own._undecayed_names, own._overwritten = of_weights[:4]
    own.scales_loss, own._trained, own._source = scales_loss, of_weights[4], None
    return own


def lora_of(inner: Adapter, paths: Any, train: Any, rank: int, alpha: float, given: Any) -> Adapter:
    adapter = Lora(inner, paths, train, rank, alpha)
    adapter._given = given
    return adapter


def chain_of(stages: dict[str, Adapter], firsts: dict[str, str], call: Fields) -> Adapter:
    return Chain(stages, firsts, CallConfig(**call))


def by_keyword(inner: Adapter, call: Fields) -> Adapter:
    return ByKeyword(inner, CallConfig(**call))


FORMAT: dict[str, Any] = {
    "set_state": set_state,
    "load": _load,
    "init_from": _init_from,
    "adapter": adapter_of,
    "treex": treex_adapter,
    "haiku": haiku_adapter,
    "flax": flax_adapter,
    "equinox": equinox_adapter,
    "keras": keras_adapter,
    "torch": torch_adapter,
    "keras_optimizer": keras_optimizer,
    "lora": lora_of,
    "chain": chain_of,
    "by_keyword": by_keyword,
    "Preset": Preset,
    "Checked": Checked,
    "Tuned": Tuned,
    "BoundModule": BoundModule,
    "BoundChain": BoundChain,
    "Finished": Finished,
    "OneDevice": placement.OneDevice,
    "OnMesh": placement.OnMesh,
    "on_same_devices": placement._on_same_devices,
    "LECUN_NORMAL": LECUN_NORMAL,
    "UNIT_ROWS": UNIT_ROWS,
}
"""By the name that a pickle holds, what it stands for. Add names, but never take one away."""
