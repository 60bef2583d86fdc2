"""After a training step, each architecture equals PyTorch in loss, weights and buffers."""

import pytest
import torch

from adapters_tests.pytorch.architectures import ARCHITECTURES
from adapters_tests.pytorch.reference import assert_trains_alike


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_step_equals_pytorchs(name):
    torch.manual_seed(0)
    assert_trains_alike(*ARCHITECTURES[name]())
