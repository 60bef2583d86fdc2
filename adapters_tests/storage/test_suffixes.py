"""Saving and exporting under a suffix that promises another format."""

import pytest

import adapters
from adapters_tests.tools import linear, points, same_bits

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, _ = points()


@pytest.fixture
def model():
    model = linear()
    model.init(X)
    model.params = {"w": X[0]}
    return model


@pytest.mark.parametrize("name", ["m.pkl", "m.pt", "m.msgpack"])
def test_a_save_is_refused_and_an_earlier_one_still_loads(model, tmp_path, name):
    with pytest.raises(ValueError, match=rf"{name}' would be a save.*\.safetensors"):
        model.save(tmp_path / name)
    assert not list(tmp_path.iterdir())
    model.save(tmp_path / "m")
    (tmp_path / "m").rename(tmp_path / name)
    for read in ("load", "load_weights"):
        getattr(other := linear(), read)(tmp_path / name)
        assert same_bits(other.params, model.params)


@pytest.mark.parametrize("name", ["m.onnx", "m.tflite", "m.safetensors", "m.keras"])
def test_an_export_is_refused(model, tmp_path, name):
    with pytest.raises(ValueError, match=r"would be an export.*end the name with \.jax"):
        model.export(tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["m", "m.safetensors", "m.ckpt", "m-0.25", "m.keras/inner"])
def test_other_names_are_quiet(model, tmp_path, name):
    model.save(tmp_path / name)
    assert (tmp_path / name).is_file()


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_checkpoint_is_refused_before_the_first_step(model, tmp_path, weights_only):
    saver = adapters.callbacks.ModelCheckpoint(
        tmp_path / "{epoch}.pt", save_weights_only=weights_only
    )
    with pytest.raises(ValueError, match="not the format that its suffix names"):
        model.fit(X, X[:, 0], callbacks=[saver], verbose=0)
    assert model.step == 0


@pytest.mark.parametrize("name", ["m.keras", "M.H5", "m.weights.h5"])
def test_a_name_that_keras_could_not_open_is_refused(model, tmp_path, name):
    (tmp_path / name).write_text("Keras's own")
    with pytest.raises(ValueError, match=r"holds a keras\.Model.*\.safetensors"):
        model.save(tmp_path / name)
    with pytest.raises(ValueError, match=r"holds a keras\.Model"):
        model.fit(X, X[:, 0], callbacks=[adapters.callbacks.ModelCheckpoint(tmp_path / name)])
    assert model.step == 0
    assert (tmp_path / name).read_text() == "Keras's own"
