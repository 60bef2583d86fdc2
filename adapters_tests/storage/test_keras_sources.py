import re

import keras
import numpy as np
import pytest

import adapters
from adapters_tests.tools import linear, same_bits


def network():
    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])


@pytest.mark.parametrize(("name", "save"), [("n.weights.h5", "save_weights"), ("n.keras", "save")])
def test_a_file_is_named_with_a_line_that_reads_it(tmp_path, name, save):
    saved, model = network(), adapters.Model(network())
    getattr(saved, save)(tmp_path / name)
    with pytest.raises(ValueError, match="Keras") as caught:
        linear().load_weights(tmp_path / name)
    line = re.search("Read it with `(.*)`", str(caught.value))[1]
    exec(line, scope := {"adapters": adapters, "keras": keras, "net": network()})
    model.load_weights(scope["weights"])
    assert same_bits(model.params, adapters.Model(saved).params)


@pytest.mark.parametrize("name", ["n.weights.h5", "n.keras", "n.h5"])
@pytest.mark.filterwarnings("error::UserWarning")
def test_keras_reads_what_is_saved_under_its_suffixes_and_so_do_we(tmp_path, name):
    model, x = adapters.Model(network(), "mse", optimizer="sgd"), np.ones((4, 3), "float32")
    saver = adapters.callbacks.ModelCheckpoint(tmp_path / name, save_weights_only="weights" in name)
    model.fit(x, x[:, :2], epochs=2, callbacks=[saver], verbose=0)
    net = network()
    net.load_weights(tmp_path / name)
    np.testing.assert_allclose(net(x), model.predict(x), atol=1e-6)
    for method in ("load", "load_weights"):
        getattr(other := adapters.Model(network()), method)(tmp_path / name)
        assert same_bits(other.params, model.params)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_save_of_ours_under_such_a_name_still_opens(tmp_path):
    saved, model = adapters.Model(network()), adapters.Model(network())
    saved.save(tmp_path / "m.safetensors")
    model.load((tmp_path / "m.safetensors").rename(tmp_path / "m.keras"))
    assert same_bits(model.params, saved.params)


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
def test_a_file_that_does_not_fit_changes_nothing(tmp_path):
    def two_layers(units):
        return keras.Sequential([network(), keras.layers.Dense(units)])

    (saved := two_layers(1)).save_weights(tmp_path / "m.weights.h5")
    (net := two_layers(5)).compile("sgd", "mse")
    before = net.get_weights()
    with pytest.raises(ValueError, match="could not be loaded"):
        adapters.Model(net).load_weights(tmp_path / "m.weights.h5")
    assert same_bits(net.get_weights(), before) and not same_bits(before[0], saved.get_weights()[0])
