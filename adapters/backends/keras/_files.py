"""Keras's own files, which only a Keras model can write and read."""

from pathlib import Path

import keras

from adapters._core.contract import Weights
from adapters._core.foreign import ForeignFiles
from adapters.backends._weights import nested
from adapters.backends.keras._paths import split


class KerasFiles(ForeignFiles):
    def write(self, module: keras.Model, path: Path) -> None:
        (module.save_weights if path.name.endswith(".weights.h5") else module.save)(str(path))

    def read(self, module: keras.Model, path: Path) -> Weights:
        module.load_weights(str(path))
        params, states = ({p: weight.value for p, weight in part.items()} for part in split(module))
        return nested(params), nested(states)
