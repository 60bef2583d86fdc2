"""`method=`, `inject=` and `inference=`: checked, and handed to a module's adapter."""

from collections.abc import Mapping
from typing import Any

import jax

from adapters._core.added import collect
from adapters._core.call_config import SYNONYMS, MatchedNames, selects_layer
from adapters._core.contract import Adapter, Call, ModuleInfo, OutputStates
from adapters._core.errors import check_choice, not_among
from adapters._core.paths import globs
from adapters._core.registry import adapt_with
from adapters._core.trees import Params, PyTree, States
from adapters._core.wrapper import Wrapper

_ON_OFFER = ("training", "rng", "rngs", "initializing", "y_true", "params", "states")


def adapt_with_options(
    module: Any, method: Any, inject: Any, inference: Any, **more: Any
) -> Adapter:
    """The adapter for the arguments of `Model`. `more` holds other fields of its `CallConfig`."""
    if method is not None:
        more["method"] = method_name(method)
    if inject is not None:
        more["inject"] = _injections(inject)
    if inference is not None:
        more["inference"] = globs("inference", inference)
    adapter = adapt_with(module, place="", frozen=None, held=None, seen=MatchedNames(), **more)
    return adapter if inject is None and inference is None else Checked(adapter)


def method_name(method: Any) -> str:
    """The name that `method=` gives, as a string or as a function such as `VAE.encode`."""
    if not isinstance(name := getattr(method, "__name__", method), str):
        raise TypeError(f"method takes the name of a method, such as 'encode', got {method!r}.")
    return name


def _injections(inject: Any) -> dict[str, str]:
    if not isinstance(inject, Mapping) or not all(isinstance(own, str) for own in inject):
        raise TypeError(
            "inject takes a dict from the module's own names to names on offer, such as "
            f"{{'noisy': 'training'}}, got {inject!r}."
        )
    choices = [spelled for name in _ON_OFFER for spelled in (name, *SYNONYMS.get(name, ()))]
    for own, name in inject.items():
        check_choice(f"inject[{own!r}]", name, choices)
    return dict(inject)


class Checked(Wrapper):
    """Raises if the module's first call shows that a name or a glob selects nothing."""

    def init(self, rng: jax.Array) -> Call:
        def call(*args: PyTree, **kwargs: PyTree) -> OutputStates:
            out = self.inner.init(rng)(*args, **kwargs)
            if self._mismatch():
                # Some layers run only in training, and an init may pay no heed to `inference`.
                with collect():
                    self.inner.apply(out.params, out.states, True, rng)(*args, **kwargs)
                if error := self._mismatch():
                    raise error
            return out

        return call

    def apply(self, params: Params, states: States, training: bool, rng: jax.Array) -> Call:
        def call(*args: PyTree, **kwargs: PyTree) -> OutputStates:
            out = self.inner.apply(params, states, training, rng)(*args, **kwargs)
            # A module that a loss calls may never have had an init.
            if training and self._get_calling().loss_fn and (error := self._mismatch()):
                raise error
            return out

        return call

    def _info(self) -> ModuleInfo:
        return self.inner._info().replace(needs_init=True)

    def _mismatch(self) -> ValueError | None:
        calling = self._get_calling()
        for own in calling.inject.keys() - calling.seen.names:
            return ValueError(
                f"inject names {own!r}, which is neither an argument of the module nor a flag "
                "(True or False) of its layers or their config objects. Check its spelling."
            )
        for pattern in calling.inference:
            if not any(selects_layer(pattern, layer) for layer in calling.seen.layers):
                layers = sorted(calling.seen.layers - {""})
                problem = f"inference pattern {pattern!r} matches no layer"
                return not_among(pattern, layers, "The layers are", problem)
        return None
