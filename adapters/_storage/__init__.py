"""Named arrays on disk: saved models, checkpoints and foreign weights."""

from adapters._storage.checkpoints import CheckpointFolder
from adapters._storage.importing import LoadReport, import_weights
from adapters._storage.packing import pack, unpack
from adapters._storage.reading import Saved, open_saved
from adapters._storage.writing import save

__all__ = [
    "CheckpointFolder",
    "LoadReport",
    "Saved",
    "import_weights",
    "open_saved",
    "pack",
    "save",
    "unpack",
]
