"""Code that runs at set points of `fit`, `evaluate` and `predict`."""

from adapters.callbacks._base import Callback, LambdaCallback
from adapters.callbacks._csv_logger import CSVLogger
from adapters.callbacks._early_stopping import EarlyStopping
from adapters.callbacks._history import History
from adapters.callbacks._learning_rate import LearningRateScheduler, ReduceLROnPlateau
from adapters.callbacks._model_checkpoint import ModelCheckpoint
from adapters.callbacks._tensorboard import TensorBoard

__all__ = [
    "CSVLogger",
    "Callback",
    "EarlyStopping",
    "History",
    "LambdaCallback",
    "LearningRateScheduler",
    "ModelCheckpoint",
    "ReduceLROnPlateau",
    "TensorBoard",
]
