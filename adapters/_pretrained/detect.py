"""These names have moved to `readers`."""

from adapters._pretrained.readers import Weights, find_weights  # noqa: F401
