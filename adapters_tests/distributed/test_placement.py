"""Meshes across slices, and weights on a device that is not the default one."""

import jax
import numpy as np
import optax
import pytest

import adapters
from adapters.callbacks import LambdaCallback
from adapters_tests.tools import assert_close, batches, classifier, points

X, Y = points(24)
W = np.random.default_rng(0).normal(size=(4, 4)).astype("float32")


def make(params=W, **options):
    module = lambda params, x: x @ params["w"]  # noqa: E731
    return adapters.Model(
        module, "crossentropy", None, optax.adam(0.1), params={"w": params}, **options
    )


def trained(model, x=X):
    model.fit(x, Y, batch_size=8, epochs=2, verbose=0)
    return model.params["w"]


@pytest.mark.parametrize(
    ("sizes", "rules", "across"),
    [
        ({"data": 2, "model": 2}, {}, "data"),
        ({"model": 2, "data": 2}, {}, "data"),
        ({"tensor": 2, "fsdp": 2}, {"w": jax.P("fsdp", "tensor")}, "fsdp"),
        ({"a": 2, "b": 2}, {"w": jax.P("a")}, "b"),
    ],
)
def test_only_the_axis_with_the_least_traffic_crosses_slices(monkeypatch, sizes, rules, across):
    monkeypatch.setattr(jax.Device, "slice_index", property(lambda d: d.id % 2), raising=False)
    weight = trained(make(sharding=(sizes, rules)))
    slices = weight.sharding.mesh.device_ids % 2
    assert np.moveaxis(slices, list(sizes).index(across), 0).tolist() == [[0, 0], [1, 1]]
    assert_close(weight, trained(make()))


@pytest.mark.parametrize("slices", [(0, 1, 0, 1), (0, 1, 2, 3), (1, 0, 1, 1)])
@pytest.mark.parametrize("sharding", ["data", "fsdp"])
def test_one_axis_takes_the_slices_in_order(monkeypatch, slices, sharding):
    monkeypatch.setattr(jax.Device, "slice_index", property(lambda d: slices[d.id]), raising=False)
    weight = trained(make(sharding=sharding))
    assert [slices[number] for number in weight.sharding.mesh.device_ids] == sorted(slices)
    assert_close(weight, trained(make()))


@pytest.mark.costly
def test_everything_goes_to_the_device_of_the_weights(family, tmp_path):
    device, places = jax.devices()[2], set()

    def look(*_):
        places.update(*(a.devices() for a in jax.live_arrays() if a.shape == X.shape))

    model, usual = classifier(family), classifier(family)
    for one in (model, usual):
        one.init(X)
    model.params = jax.device_put(model.params, device)
    usual.fit(X, Y, verbose=0)
    model.save(tmp_path / "model")
    model.load(tmp_path / "model")
    with jax.transfer_guard_device_to_device("disallow"):
        model.fit(X, Y, callbacks=[LambdaCallback(on_epoch_end=look)], verbose=0)
        assert_close(model.evaluate(batches(X, Y), verbose=0), usual.evaluate(X, Y, verbose=0))
        assert_close(model.predict(X), usual.predict(X))
    assert places == {device}
    assert {leaf.device for leaf in jax.tree.leaves((model.params, model.opt_state))} == {device}


@pytest.mark.parametrize("home", [0, 1])
def test_data_on_another_device_comes_to_the_weights(home):
    device, x = jax.devices()[home], jax.device_put(X, jax.devices()[3])
    model, usual = make(jax.device_put(W, device) if home else W), make()
    assert_close(trained(model, x), trained(usual))
    assert_close(model.train_on_batch(x, Y), usual.train_on_batch(X, Y))
    assert_close(model.predict(x), usual.predict(X))
    assert model.params["w"].device == device


def test_weights_that_were_only_made_elsewhere_train_on_the_default_device():
    with jax.default_device(jax.devices()[1]):
        weight = jax.numpy.asarray(W)
    assert trained(make(weight)).device == jax.devices()[0]


def test_weights_stay_on_a_mesh_of_one_device():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[1:2]), ("data",))
    weight = trained(make(jax.device_put(W, jax.NamedSharding(mesh, jax.P()))))
    assert weight.devices() == {jax.devices()[1]}
    assert_close(weight, trained(make()))


def test_an_ensemble_stays_on_the_device_of_its_members():
    device = jax.devices()[1]
    ensemble = adapters.Ensemble(
        lambda seed: make(jax.device_put(W, device), seed=seed), seed=[0, 1]
    )
    with jax.transfer_guard_device_to_device("disallow"):
        ensemble.fit(X, Y, batch_size=8, epochs=2, verbose=0)
    assert ensemble[0].params["w"].device == device
    assert_close(ensemble[0].params["w"], trained(make(seed=0)))
