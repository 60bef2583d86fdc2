"""One adapter for each framework. A framework is imported only when its module is wrapped."""

from adapters._core import call_config, foreign, registry

for _type, _adapter in {
    "flax.linen.Module": "flax.linen:LinenAdapter",
    "flax.nnx.Module": "flax.nnx:NNXAdapter",
    "haiku.Transformed": "haiku:HaikuAdapter",
    "haiku.TransformedWithState": "haiku:HaikuAdapter",
    "haiku.MultiTransformed": "haiku:HaikuAdapter",
    "haiku.MultiTransformedWithState": "haiku:HaikuAdapter",
    "equinox.Module": "equinox:EquinoxAdapter",
    "treex.Module": "treex.adapter:TreexAdapter",
    "keras.Layer": "keras.adapter:KerasAdapter",
    "torch.nn.Module": "torch.adapter:TorchAdapter",
    "adapters.nn.Module": "module:ModuleAdapter",
    "builtins.tuple": "function:adapt_pair",
    "builtins.object": "function:adapt_function",
}.items():
    registry.DEFERRED[_type] = f"{__name__}.{_adapter}"

call_config.FRAMEWORKS.update(("flax", "haiku", "equinox", "keras", "treex", "treeo", "torch"))

for _kind in ("loss", "metric", "optimizer", "callback"):
    _file = f"{__name__}.keras.{'scoring' if _kind in ('loss', 'metric') else _kind}"
    foreign.TRANSLATORS.setdefault("keras", {})[_kind] = f"{_file}:translate_{_kind}"
    foreign.TRANSLATORS.setdefault("torch", {})[_kind] = f"{__name__}.torch.refusals:untranslated"

__all__: list[str] = []
