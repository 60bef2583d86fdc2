"""The log that a callback monitors, read alike for our callbacks and for translated ones."""

import math
import numbers
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from adapters._core.errors import NonFiniteValueError, listing, suggestion

# A metric may have no value at first, as the correlation of constant predictions has none.
_MOST_WITHOUT_VALUE = 3


class Monitored:
    """The `key` of the logs that a callback of the class `owner` follows, in one `fit`.

    Attributes:
        seen: Whether some logs have had the key.
        has_value: Whether it has been a number that another could be compared with.
    """

    def __init__(self, owner: str, key: str, validates: bool) -> None:
        self.key, self.label, self._validates = key, f"{owner}(monitor={key!r})", validates
        self.seen = self.has_value = False
        self._without_value: list[float] = []

    def read(self, logs: Mapping[str, Any]) -> float | None:
        """The value, or None if these logs do not measure it."""
        if self.key not in logs:
            if not (self.seen or self._may_come_later(logs)):
                raise self._missing(list(logs))
            return None
        if (value := scalar(logs[self.key])) is None:
            raise ValueError(
                f"{self.label} needs one number, but the logs hold a "
                f"{type(logs[self.key]).__name__} of shape {np.shape(logs[self.key])}. "
                "Monitor a value that is a scalar."
            )
        self.seen = True
        return value

    def counts(self, value: float, higher: bool) -> bool:
        """Whether to act on a value. NaN and the worst infinity count only once there is a best."""
        self.has_value |= value > -math.inf if higher else value < math.inf
        if not self.has_value:
            self._without_value.append(value)
            if len(self._without_value) >= _MOST_WITHOUT_VALUE:
                self.require_value()
        return self.has_value

    def require_value(self) -> None:
        if self._without_value and not self.has_value:
            raise NonFiniteValueError(
                f"{self.label} got only {listing(self._without_value)}, so it cannot tell which "
                "model is best. Look for a class that the data lacks, or for a model that has "
                "diverged, or monitor another key."
            )

    def _may_come_later(self, logs: Mapping[str, Any]) -> bool:
        """Whether the key may only be waiting for an epoch with validation."""
        validated = any(re.fullmatch("val_(.+_)?loss", str(key)) for key in logs)
        return self._validates and self.key.startswith("val_") and not validated

    def _missing(self, keys: list[str]) -> ValueError:
        plain = self.key.removeprefix("val_")
        fix = (
            f" Pass validation_data or validation_split to fit, or use monitor={plain!r}."
            if plain in keys and not any(str(key).startswith("val_") for key in keys)
            else suggestion(self.key, keys)
        )
        return ValueError(
            f"{self.label} finds no such key in the logs.{fix} The keys are: {listing(keys)}."
        )


def scalar(value: Any) -> float | None:
    """A logged value as a float, or None if it is not one number."""
    if isinstance(value, float | numbers.Real) or getattr(value, "shape", None) == ():
        return float(value)
    return None
