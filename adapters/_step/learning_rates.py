"""The learning rates that `optax.inject_hyperparams` exposes."""

from collections.abc import Iterable
from typing import Any

from adapters._core.errors import check_number
from adapters._core.paths import join

_RATE = "learning_rate"


def find_rates(paths: Iterable[str], patterns: Iterable[str]) -> dict[str, str]:
    """The state's path for each exposed rate, by log key. `patterns` name several optimizers."""
    found = [p for p in paths if p.startswith("opt_state/") and p.endswith(f"/hyperparams/{_RATE}")]
    owners = sorted(patterns, key=len, reverse=True)

    def key(path: str) -> str:
        where = path.removeprefix("opt_state/").removesuffix(f"hyperparams/{_RATE}")
        owner = next((name for name in owners if where.startswith(name + "/")), None)
        if owner is not None and sum(p.startswith(f"opt_state/{owner}/") for p in found) == 1:
            return join(_RATE, owner)
        return join(_RATE, where.rstrip("/")) if len(found) > 1 else _RATE

    return {key(path): path for path in found}


def rate_changes(rates: dict[str, str], paths: Iterable[str], value: Any) -> dict[str, float]:
    """The new value for each path, from one number or a dict by pattern."""
    if not rates:
        raise ValueError(
            "The optimizer does not expose its learning rate. Build it with "
            "optax.inject_hyperparams(optax.adam)(learning_rate=1e-3)."
        )
    if any(f"/hyperparams_states/{_RATE}" in path for path in paths):
        raise ValueError(
            "The learning rate follows a schedule, which would overwrite the new value. Give "
            "optax.inject_hyperparams a constant rate, or chain optax.contrib.reduce_on_plateau()."
        )
    named = value if isinstance(value, dict) else None
    wanted = {join(_RATE, k): v for k, v in named.items()} if named else dict.fromkeys(rates, value)
    if unknown := wanted.keys() - rates.keys():
        raise ValueError(
            f"There is no {sorted(unknown)}. The optimizer exposes {list(rates)}. Assign one "
            "number, or a dict with the keys of model.learning_rate."
        )
    return {rates[key]: check_number(key, rate) for key, rate in wanted.items()}
