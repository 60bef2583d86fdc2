"""Which of a module's weights get factors, and which train as they are."""

from collections.abc import Sequence
from typing import Any

from adapters._core.contract import Adapter, frozen_by, origins_of
from adapters._core.errors import listing
from adapters._core.paths import by_path, glob_suggestion, matches, require_match
from adapters._core.ties import copies
from adapters._core.trees import Params, is_float


class Selection:
    """The globs `paths` and `train` on a module's params. Any name of a tied weight selects it.

    Attributes:
        matrices: The paths that get factors, each with the first path that holds its weight.
        frozen: The paths of the params and states that do not train.
    """

    def __init__(
        self, adapter: Adapter, params: Params, paths: Sequence[str], train: Sequence[str]
    ) -> None:
        self._weights, self._already_frozen = by_path(params), frozen_by(adapter, params)
        self._firsts = {path: path for path in self._weights}
        for names in copies(origins_of(adapter, params))[0]:
            if held := [name for name in names if name in self._weights]:
                self._firsts |= dict.fromkeys(names, held[0])
        matrices = [name for name, path in self._firsts.items() if _is_matrix(self._weights[path])]
        tuned = [name for pattern in paths for name in self._require_matrix(pattern, matrices)]
        names = list(self._firsts)
        trained = [name for p in train for name in require_match("lora's train", p, names)]
        self.matrices = self._copies(tuned)
        self.frozen = self._already_frozen | (self._weights.keys() - self._copies(trained).keys())

    def _copies(self, names: list[str]) -> dict[str, str]:
        firsts = {self._firsts[name] for name in names}
        return {path: self._firsts[path] for path in self._weights if self._firsts[path] in firsts}

    def _require_matrix(self, pattern: str, matrices: list[str]) -> list[str]:
        if found := [name for name in matrices if matches(pattern, name)]:
            return found
        if frozen := sorted(path for path in self._already_frozen if matches(pattern, path)):
            raise ValueError(
                f"lora's pattern {pattern!r} selects no matrix that can train: the module has "
                f"frozen {listing(frozen, 3)}. Leave its layers trainable, since lora freezes them."
            )
        others = [name for name in self._firsts if matches(pattern, name)]
        raise ValueError(
            f"lora's pattern {pattern!r} selects no matrix"
            f"{f', only {listing(others, 3)}' if others else ''}."
            f"{glob_suggestion(pattern, matrices)} The matrices are: {listing(matrices)}."
        )


def _is_matrix(weight: Any) -> bool:
    return is_float(weight) and weight.ndim >= 2 and weight.size > 0
