"""One adapter for each framework. A framework is imported only when its module is wrapped."""

from adapters._core.foreign import KINDS, register_translator
from adapters._core.registry import register_deferred

for _type, _adapter in {
    "flax.linen.Module": "flax.linen.LinenAdapter",
    "flax.nnx.Module": "flax.nnx.NNXAdapter",
    "haiku.Transformed": "haiku.HaikuAdapter",
    "haiku.TransformedWithState": "haiku.HaikuAdapter",
    "haiku.MultiTransformed": "haiku.HaikuAdapter",
    "haiku.MultiTransformedWithState": "haiku.HaikuAdapter",
    "equinox.Module": "equinox.EquinoxAdapter",
    "treex.Module": "treex.adapter.TreexAdapter",
    "keras.Layer": "keras.adapter.KerasAdapter",
    "adapters.nn.Module": "module.ModuleAdapter",
    "builtins.tuple": "function.adapt_pair",
    "builtins.object": "function.adapt_function",
}.items():
    register_deferred(_type, f"{__name__}.{_adapter}")

for _kind in KINDS:
    _file = "scoring" if _kind in ("loss", "metric") else _kind
    register_translator("keras", _kind, f"{__name__}.keras.{_file}:translate_{_kind}")

__all__: list[str] = []
