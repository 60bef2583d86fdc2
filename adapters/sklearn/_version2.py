"""Opens the estimators that were pickled when the format's version was 2.

Their pickles import `Classifier` or `Regressor`, and then call `pickle.loads` on bytes that name
the private classes of that release. So importing this package makes each of those names resolve:
to a stand-in that only records what it is given, unless something of that name is still there.
Then all that was loaded is pickled in the present format, and opened like any other pickle.
"""

# ruff: noqa: SLF001

import functools
import importlib
import sys
import types
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

import adapters
from adapters._core.batch import Batch
from adapters._core.paths import by_path, map_by_path
from adapters._model import pickling
from adapters._runtime.engine import Engine

_OLD_NAMES = {
    "_model": "Model",
    "_front.copying": "_engine_from _Options _PlainPickleCheck Unchanging",
    "_core.calling": "Calling Seen",
    "_core.ties": "Origin",
    "_core.wrapping": "ByKeyword Preset",
    "_runtime.placement": "OneDevice OnMesh _on_same_devices",
    "_runtime.starting_weights": "StartingWeights",
    "_runtime.traced": "Settings",
    "_scoring.label_kinds": "LabelKind Amounts Rates Signs Binary Classes Decisions",
    "_step.accumulate": "Group Pending",
    "_step.custom": "make_steps",
    "_step.loss_scale": "LossScale",
    "_step.preprocess": "Preprocess",
    "_wrappers.call_options": "Checked",
    "_wrappers.lora.factors": "Tuned",
    "backends._flax_axes": "AxisRules",
    "backends._weights": "Builds",
    "backends.linen": "LinenAdapter",
    "backends.nnx": "NNXAdapter",
    "backends.pytree": "PytreeAdapter",
    "backends.treex": "TreexAdapter",
    "backends.keras._adapter": "KerasAdapter",
    "backends.keras._compiled": "Compiled",
    "backends.keras._metric": "KerasMetric KerasAccuracy _CutAtHalf _UpdateState",
    "backends.keras._optimizer": "KerasOptimizer ModelsOptimizer _Weight",
    "backends.keras._original": "Original",
    # These also get all the public names of their package.
    **{f"losses.{name}": "_Penalty" for name in ("_classification", "_penalties", "_regression")},
    **{f"metrics.{name}": "_ByClass" for name in ("_accuracy", "_auc", "_counts", "_regression")},
    **{f"nn.{name}": "" for name in ("_normalization", "_windows")},
}
_NO_STAND_IN = {
    "_Options": dict,
    "_PlainPickleCheck": type,
    "_on_same_devices": pickling.FORMAT["on_same_devices"],
    **{name: pickling.FORMAT[name] for name in ("OneDevice", "OnMesh", "Tuned")},
}


class _WithAnyMethod(type):
    def __getattr__(cls, name: str) -> Any:
        """Old losses and metrics hold their own methods, which are not needed any more."""
        return super().__getattribute__(name) if name.startswith("__") else lambda *_: None


class _StandIn(metaclass=_WithAnyMethod):
    """Has the attributes of an old object, or the `given` fields of a tuple or a call."""

    __slots__ = ("__dict__", "given")
    given: tuple[Any, ...]
    takes_key = False  # `Injector` is called as the pickle opens, and reads this of `Seen`.
    from_logits = ignore_label = None

    def __new__(cls, *given: Any) -> Self:
        self = super().__new__(cls)
        self.given = given
        return self

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"This {type(self).__name__} has no {name!r}: an older release pickled it outside an "
            "estimator. With that release, call model.save(path), and here model.load(path)."
        )


def _provide(path: str, names: list[str]) -> None:
    """Make these names resolve in the module at `path`, which need no longer exist."""
    name, (*folders, _) = f"adapters.{path}", path.split(".")
    if PathFinder.find_spec(name, [str(Path(adapters.__path__[0], *folders))]):
        module = importlib.import_module(name)
    else:
        module = sys.modules.setdefault(name, types.ModuleType(name))
    own = {n: _NO_STAND_IN.get(n) or type(n, (_StandIn,), {"__module__": name}) for n in names}
    if folders in (["losses"], ["metrics"], ["nn"]):
        package = getattr(adapters, folders[0])
        own |= {public: getattr(package, public) for public in package.__all__}
    vars(module).update(own | vars(module))


for _path, _names in _OLD_NAMES.items():
    _provide(_path, _names.split())


def upgraded(attributes: dict[str, Any]) -> dict[str, Any]:
    """An old estimator's attributes, with present objects in place of all old ones."""
    return pickling.open_pickle_v3(_Upgrader.dumps(attributes))


class _Upgrader(pickling.Pickler):
    """Reads only attributes of version 2, even of an object whose class is still there."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, _StandIn) and type(obj).__name__ == "Model":
            return object.__new__, (adapters.Model,), vars(obj), None, None, pickling.set_state
        return super().reducer_override(obj)

    def call_for(self, kind: str, old: Any) -> tuple[Any, ...] | None:
        call = pickling.call_fields(getattr(old, "_calling", None))
        match kind:
            case "_engine_from":
                return dict, _engine(*old.given[1:])
            case "ModuleAdapter" | "PytreeAdapter":
                return pickling.adapter_of, old._module, call
            case "FunctionAdapter":
                return pickling.adapter_of, old._f, call, old._params, old._states
            case "PairAdapter":
                return pickling.adapter_of, (old._make, old._f), call
            case "TreexAdapter":
                return pickling.treex_adapter, old._module, old._layers, call
            case "HaikuAdapter":
                return pickling.haiku_adapter, old._f, call
            case "LinenAdapter" | "NNXAdapter":
                variables = old._variables if kind == "LinenAdapter" else None
                return pickling.flax_adapter, old._module, variables, old._axis_rules._rules, call
            case "EquinoxAdapter":
                parts = old._rest, *old._weights, old._indices
                return pickling.equinox_adapter, *parts, old._is_pair, old._batched, call
            case "KerasAdapter":
                return pickling.keras_adapter, old._model, old.chosen, vars(old._original), call
            case "KerasOptimizer" | "ModelsOptimizer":
                weights = {path: weight.given for path, weight in old._weights.items()}
                paths = {path: name for path, (name, _, _) in weights.items()}
                undecayed = {path for path, (_, decays, _) in weights.items() if not decays}
                overwritten = {path for path, (_, _, is_so) in weights.items() if is_so}
                sets = paths, undecayed, old._undecayed_names, overwritten
                return pickling.keras_optimizer, old._optimizer, old.scales_loss, *sets, None
            case "Lora":
                settings = old._paths, old._train, old._rank, old._alpha
                return pickling.lora_of, old.inner, *settings, old._given
            case "Chain":
                return pickling.chain_of, old.stages, old._firsts, call
            case "ByKeyword":
                return pickling.by_keyword, old.given[0], pickling.call_fields(old.given[1])
            case "Preset":
                return pickling.FORMAT[kind], old.inner, *old._given
            case "Checked":
                return pickling.FORMAT[kind], old.inner
        return None


def _engine(make: Any, options: dict[str, Any], kept: Any, remembered: Any) -> dict[str, Any]:
    start, settings, seed, state, sample, infinite = kept.given
    placement, steps, is_eager = settings.given
    options = options | {"trainer": make.args[0], "seed": seed, "run_eagerly": is_eager}
    options["steps_per_execution"] = steps
    options["preprocess"] = options["preprocess"] and options["preprocess"]._f
    if "metrics" in options["inherited"]:  # They are read from the compiled model again.
        del options["metrics"]
    if scale := state.loss_scale:
        scale = dict(zip(("factor", "good_steps"), scale.given, strict=True))
    arrays = by_path(state.replace(pending=None, loss_scale=scale))
    return {
        "start": start.given,
        "options": options,
        "placement": placement,
        "fill": functools.partial(_fill, arrays, sample, infinite),
        "remembered": remembered,
    }


def _fill(arrays: dict[str, Any], sample: Batch, infinite: frozenset[str], engine: Engine) -> None:
    def leaf(path: str, like: jax.ShapeDtypeStruct) -> Any:
        # A fit ends with no gradients pending.
        return np.zeros(like.shape, like.dtype) if path.startswith("pending/") else arrays[path]

    engine.adopt(map_by_path(leaf, engine.abstract_state(sample)), sample)
    engine.state.initially_nonfinite = infinite
