"""A save that someone else can use: `metadata`, `describe` and `load_weights(skip=)`."""

import json

import jax
import numpy as np
import optax
import pytest

import adapters
from adapters import nn
from adapters_tests.released.programs import FIXTURES
from adapters_tests.tools import by_path, linear, points, same_bits

X, Y = points()
NOTES = {"classes": ["Adélie", "\x1b[31m"], "f1": np.float32(0.5), "sizes": (1, 2)}


def test_describe_gives_the_notes_the_options_and_the_versions_without_any_array(tmp_path):
    model = linear(metrics=["mae"], optimizer="adam", clip_norm=2, seed=3)
    model.fit(X, X[:, 0], verbose=0)
    model.save(path := tmp_path / "model.safetensors", metadata=NOTES)
    header = 8 + int.from_bytes((whole := path.read_bytes())[:8], "little")
    path.write_bytes(whole[:header].ljust(len(whole), b"\xff"))
    described = adapters.describe(path)
    assert described == json.loads(json.dumps(described))
    assert (described["step"], described["metadata"]) == (2, NOTES | {"sizes": [1, 2]})
    assert described["options"].items() >= {"loss": "mse", "clip_norm": 2, "seed": 3}.items()
    assert described["versions"].items() >= {"jax": jax.__version__, "format": 3}.items()


def test_describe_reads_a_checkpoint_folder_and_older_saves(tmp_path):
    linear().fit(X, X[:, 0], epochs=4, checkpoint_dir=tmp_path, verbose=0)
    assert adapters.describe(tmp_path)["step"] == 8
    for path in FIXTURES.glob("v[12]*.safetensors"):
        described = adapters.describe(path)
        assert (type(described["step"]), described["metadata"]) == (int, None)
    np.savez(other := tmp_path / "other.npz", w=X)
    with pytest.raises(ValueError, match="load_weights"):
        adapters.describe(other)


@pytest.mark.parametrize("notes", [{0: "cat"}, {"a": [X]}, {"a", "b"}])
def test_notes_that_would_not_come_back_are_refused(tmp_path, notes):
    with pytest.raises(TypeError, match="Nothing was written: metadata"):
        linear().save(tmp_path / "model.safetensors", metadata=notes)
    assert not any(tmp_path.iterdir())


def test_a_head_of_another_size_is_skipped(family, tmp_path):
    tokens = np.ones((2, 3), np.int32)
    old, new = (adapters.Model(family.tagger(classes), seed=classes) for classes in (3, 5))
    old.init(tokens)
    old.params = jax.tree.map(lambda weight: weight + 1, old.params)
    old.save(path := tmp_path / "old.safetensors")
    new.init(tokens)
    head = {name: weight for name, weight in by_path(new.params).items() if 5 in weight.shape}
    with pytest.raises(ValueError, match="pass skip="):
        new.load_weights(path)
    report = new.load_weights(path, skip=list(head))
    assert same_bits(by_path(new.params), by_path(old.params) | head)
    assert (len(report.loaded), report.missing, report.unused) == (1, [], [])


def test_skip_builds_a_model_that_has_seen_no_data(tmp_path):
    def model(classes):
        net = nn.Sequential(nn.Linear(8, name="body"), nn.Linear(classes, name="head"))
        return adapters.Model(net, "crossentropy", None, optax.sgd(0.1), ema=0.5)

    (old := model(3)).fit(X, Y, verbose=0)
    old.save(path := tmp_path / "old.safetensors")
    (new := model(5)).load_weights(path, skip="head")
    assert same_bits(new.ema_params["body"], old.ema_params["body"])
    assert new.predict(X).shape == (40, 5)
    with pytest.raises(ValueError, match="skip pattern 'heads' matches nothing"):
        new.load_weights(path, skip="heads")


@pytest.mark.parametrize(
    ("source", "options"), [({"v": X[0]}, {"strict": False}), ({"w": X[0]}, {"skip": "*"})]
)
def test_a_call_that_loads_nothing_is_an_error(source, options):
    with pytest.raises(ValueError, match="would be loaded"):
        linear().load_weights(source, **options)
