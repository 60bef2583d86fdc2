"""Examples of different lengths, and the chunked loss, on a mesh."""

import jax
import numpy as np
import optax
import pytest

import adapters
from adapters_tests.text import test_chunked_loss as chunked
from adapters_tests.text.sequences import model_of, one_at_a_time, start, tag, texts
from adapters_tests.tools import assert_close


@pytest.mark.parametrize("sharding", ["data", "fsdp"])
def test_examples_of_different_lengths_train_as_one_at_a_time(sharding):
    (x, y), model = texts(), model_of(sharding=sharding)
    model.fit(x, y, batch_size=8, shuffle=False, verbose=0)
    params, _ = one_at_a_time(tag, start(), x, y, 8)
    assert_close(model.params, params)
    assert_close(model.predict(x, batch_size=8), [tag(params, np.array([text]))[0] for text in x])


@pytest.mark.parametrize("rules", [None, {"table": jax.sharding.PartitionSpec("model")}])
def test_chunks_on_a_mesh_give_what_one_device_does(rules):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))
    (x, y), f, options = (
        chunked.text(),
        chunked.module(chunked.HEADS["einsum"]),
        (None, optax.sgd(1.0)),
    )
    sharding = (mesh, rules) if rules else "data"
    split = adapters.Model(f, chunked.IGNORING, *options, params=chunked.start(), sharding=sharding)
    plain = adapters.Model(f, chunked.by_hand, *options, params=chunked.start())
    assert chunked.is_chunked(split, x, y)
    assert split.train_on_batch(x, y) == pytest.approx(plain.train_on_batch(x, y), rel=1e-5)
    assert_close(split.params, plain.params)
