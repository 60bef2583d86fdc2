"""Modules that make their weights as they are called, and a small set of layers."""

from adapters.nn._layers import Dropout, Embedding, Flatten, Linear, Sequential
from adapters.nn._module import Module, to_module
from adapters.nn._normalization import BatchNorm, LayerNorm
from adapters.nn._windows import AvgPool, Conv, MaxPool

__all__ = [
    "AvgPool",
    "BatchNorm",
    "Conv",
    "Dropout",
    "Embedding",
    "Flatten",
    "LayerNorm",
    "Linear",
    "MaxPool",
    "Module",
    "Sequential",
    "to_module",
]
