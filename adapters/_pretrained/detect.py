"""This name has moved to `readers`."""

from adapters._pretrained.readers import Weights  # noqa: F401
