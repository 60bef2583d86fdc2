"""`loss_weights=`: a factor for each term of the loss, by name or by position."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from adapters._core.errors import check_number, listing, suggestion
from adapters._scoring.weighting import Weighted


class WeightedLosses(NamedTuple):
    """What a trainer is given as its `loss`, when there is more to say than the loss.

    One that is `inherited` from a compiled model is logged as Keras does it: with a term for each
    of several outputs, under its layer's name and without its factor, and with no other terms.
    """

    loss: Any
    weights: Any = None
    inherited: bool = False


class LossWeights:
    """A dict by output or by term, a list with one number for each term, one number, or None."""

    def __init__(self, given: Any) -> None:
        def number(value: Any) -> float:
            return check_number("Each of loss_weights", value, -math.inf)

        self._given: dict[str, float] | list[float] | float | None
        if isinstance(given, Mapping):
            self._given = {str(key): number(value) for key, value in given.items()}
        elif isinstance(given, list | tuple) or np.ndim(given):
            self._given = list(map(number, given))
        else:
            self._given = None if given is None else number(given)

    @property
    def keys(self) -> list[str]:
        return list(self._given) if isinstance(self._given, dict) else []

    def applied(self, terms: Mapping[str, Weighted]) -> dict[str, Weighted]:
        """The terms that get a factor, multiplied by it."""
        return {
            name: dataclasses.replace(terms[name], total=terms[name].total * factor)
            for name, factor in self._factors(list(terms)).items()
        }

    def _factors(self, names: list[str]) -> dict[str, float]:
        match self._given:
            case None:
                return {}
            case dict(by_name):
                return {_term_called(key, names): factor for key, factor in by_name.items()}
            case list(factors) if len(factors) != len(names):
                raise ValueError(
                    f"loss_weights has {len(factors)} numbers, but the loss has the terms "
                    f"{listing(names)}. Pass one for each, or a dict by name."
                )
            case list(factors):
                return dict(zip(names, factors, strict=True))
            case factor:
                return dict.fromkeys(names, factor)


def _term_called(key: str, names: list[str]) -> str:
    for name in (key, f"{key}_loss", f"output_{key}_loss"):
        if name in names:
            return name
    raise ValueError(
        f"loss_weights has the key {key!r}, which names no term of the loss."
        f"{suggestion(key, names)} The terms are: {listing(names)}."
    )
