"""PyTorch's own results, to compare ours with."""

import copy
from unittest import mock

import numpy as np
import optax
import torch

import adapters

RATE = 0.1


def arrays(batch):
    return {name: tensor.numpy() for name, tensor in batch.items()}


def weights_of(net):
    tensors = [*net.named_parameters(), *net.named_buffers()]
    return {name: tensor.detach().double().numpy() for name, tensor in tensors}


def assert_same_change(ours, theirs, start, tolerance=2e-3):
    """Each weight has moved as PyTorch's has, to a share of that weight's largest move."""
    ours, theirs, start = map(weights_of, (ours, theirs, start))
    assert ours.keys() == theirs.keys()
    for name, wanted in theirs.items():
        moved = np.abs(np.nan_to_num(wanted - start[name])).max(initial=0)
        np.testing.assert_allclose(ours[name], wanted, 1e-6, tolerance * moved + 2e-7, err_msg=name)


def stepped(net, loss_of):
    """A copy of the module after one step of SGD in PyTorch, and that step's loss."""
    net = copy.deepcopy(net).train()
    (loss := loss_of(net)).backward()
    torch.optim.SGD(net.parameters(), RATE).step()
    return net, loss.item()


def assert_trains_alike(net, batch):
    model = adapters.Model(net, optimizer=optax.sgd(RATE))
    logs = model.train_on_batch(arrays(batch))
    theirs, loss = stepped(net, lambda net: net(**batch)["loss"])
    np.testing.assert_allclose(logs["loss"], loss, rtol=1e-5)
    assert_same_change(model.to_module(), theirs, net)


def exports():
    """In a `with` block, a mock that counts the exports."""
    return mock.patch.object(torch.export, "export", side_effect=torch.export.export)
