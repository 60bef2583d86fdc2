import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import adapters
from adapters_tests.tools import (
    assert_close,
    by_path,
    classifier,
    linear,
    points,
    same_bits,
    weights,
)
from adapters_tests.zoo import function

X, Y = points(16)
FIXTURES = Path(__file__).parent.parent / "fixtures"


def with_odd_arrays(family, seed):
    def odd(x, params, states, initializing, rng):
        if initializing:
            values = jax.random.normal(rng, (2, 3))
            params = {"half": values[0].astype(jnp.bfloat16), "turned": values.T}
            states = {"count": jnp.arange(3), "key": rng, "empty": jnp.zeros((0, 2))}
        return adapters.OutputStates(x, params, states | {"count": states["count"] + 1})

    module = adapters.chain(net=family.classifier(0.3), odd=odd)
    return adapters.Model(module, "crossentropy", None, optax.adam(0.01), ema=0.9, seed=seed)


@pytest.mark.bits
@pytest.mark.costly
def test_a_loaded_model_has_the_same_bits_and_trains_on_alike(family, tmp_path):
    path = tmp_path / "run [1] é" / "model one.safetensors"
    model, loaded = with_odd_arrays(family, 0), with_odd_arrays(family, 1)
    model.fit(X, Y, batch_size=8, verbose=0)
    model.save(path)
    loaded.load(path)
    assert same_bits(weights(loaded), weights(model))
    for one in (model, loaded):
        one.fit(X, Y, batch_size=8, verbose=0)
    assert same_bits(weights(loaded), weights(model))


@pytest.mark.jax_only
def test_the_files_of_the_first_format_open_whole(family, tmp_path):
    name = family.__name__.rpartition(".")[2]
    path, expected = FIXTURES / f"v1-{name}.safetensors", np.load(FIXTURES / "v1-predictions.npz")
    model = classifier(family, 0.3, ema=0.9)
    model.load(path)
    assert model.step == 4
    assert_close(model.predict(X), expected[name])
    model.save(tmp_path / "again")
    old, new = (safetensors.numpy.load_file(p) for p in (path, tmp_path / "again"))
    assert old.keys() == new.keys() and same_bits(old, new)

    for_inference = adapters.Model(family.classifier(0.3))
    for_inference.load(path)
    for_inference.export(tmp_path / "f")
    served = jax.export.deserialize(bytearray((tmp_path / "f").read_bytes()))
    assert_close(served.call(X[:5]), expected[name][:5])


def test_a_checkpoint_of_the_first_format_resumes(tmp_path):
    shutil.copy(FIXTURES / "v1-checkpoint.safetensors", tmp_path / "checkpoint-000001.safetensors")
    options = {"batch_size": 4, "epochs": 3, "verbose": 0, "validation_data": (X, X[:, 0])}
    resumed, unbroken = linear(metrics="mae"), linear(metrics="mae")
    begun = []
    hooks = [
        adapters.callbacks.EarlyStopping(patience=5, restore_best_weights=True),
        adapters.callbacks.LambdaCallback(on_train_batch_begin=lambda i, logs: begun.append(i)),
    ]
    history = resumed.fit(X, X[:, 0], checkpoint_dir=tmp_path, callbacks=hooks, **options).history
    assert begun == [2, 3, 0, 1, 2, 3]
    assert_close(history, unbroken.fit(X, X[:, 0], **options).history)
    assert_close(resumed.params, unbroken.params)


def test_weights_load_by_their_paths_from_other_tools(family, tmp_path):
    source, target = classifier(family), classifier(family, ema=0.9, seed=1)
    source.init(X)
    arrays = {
        k: np.asarray(v) + 1 for k, v in (by_path(source.params) | by_path(source.states)).items()
    }
    np.savez(tmp_path / "w.npz", **{f"net.{name}": array for name, array in arrays.items()})
    target.init(X)
    report = target.load_weights(tmp_path / "w.npz", rename=lambda name: name[4:])
    assert (sorted(report.loaded), report.missing, report.unused) == (sorted(arrays), [], [])
    assert same_bits(by_path(target.ema_params) | by_path(target.states), arrays)
    assert same_bits(target.params, target.ema_params)


def test_a_checkpoint_folder_gives_its_newest_weights(tmp_path):
    trained, other = linear(), linear()
    trained.fit(X, X[:, 0], epochs=3, checkpoint_dir=tmp_path, verbose=0)
    other.load_weights(tmp_path)
    assert same_bits(other.params, trained.params)


def test_a_failed_load_changes_nothing(tmp_path):
    model, other = linear(optimizer=optax.adam(0.1)), classifier(function)
    for one, y in ((model, X[:, 0]), (other, Y)):
        one.train_on_batch(X, y)
    model.save(tmp_path / "good")
    other.save(tmp_path / "other")
    data = (tmp_path / "good").read_bytes()
    (tmp_path / "flipped").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    (tmp_path / "cut").write_bytes(data[:-5])
    model.train_on_batch(X, X[:, 0])
    before = weights(model)
    for name, message in [
        ("flipped", "checksum"),
        ("cut", "damaged"),
        ("no", "No such"),
        ("other", "lacks"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            model.load(tmp_path / name)
    assert same_bits(weights(model), before)


def test_weights_that_are_not_finite_replace_no_good_ones(tmp_path):
    def loss(params, step):  # Finite, but its second gradient is not.
        return jnp.sqrt((params["w"] ** 2).sum() * (1 - step))

    keep = adapters.callbacks.ModelCheckpoint(tmp_path / "kept")
    with pytest.raises(adapters.NonFiniteError, match="gradient"):
        linear(loss).fit(X, epochs=3, callbacks=[keep], checkpoint_dir=tmp_path, verbose=0)
    for path in (tmp_path / "kept", max(tmp_path.glob("checkpoint-*"))):
        assert_close(safetensors.numpy.load_file(path)["params/w"], np.full(4, 0.95))


def test_a_model_that_would_drop_a_part_of_the_file_refuses_it(tmp_path):
    model = classifier(function, ema=0.9, freeze="out")
    model.init(X)
    model.save(tmp_path / "f")
    with pytest.raises(ValueError, match="'ema_params/hidden/kernel'"):
        classifier(function, freeze="out").load(tmp_path / "f")
    with pytest.raises(ValueError, match=r"frozen: 'out/bias'.*model\.freeze"):
        classifier(function, ema=0.9).load(tmp_path / "f")


def test_weights_alone_load_into_a_model_that_then_trains(tmp_path):
    source = adapters.Model(function.classifier(), seed=3)
    expected = source.predict(X)
    source.save(tmp_path / "f")
    for load in ("load", "load_weights"):
        model = classifier(function, ema=0.5)
        getattr(model, load)(tmp_path / "f")
        assert same_bits(model.predict(X), expected)
        model.train_on_batch(X, Y)
        assert model.step == 1


def test_calls_that_need_weights_say_how_to_get_them(tmp_path):
    model = classifier(function)
    np.savez(tmp_path / "w.npz", a=np.ones(1))
    assert model.params is None and model.step == 0
    for call in (model.save, model.export, model.load_weights):
        with pytest.raises(RuntimeError, match=r"model\.init\(x\)"):
            call(tmp_path / "w.npz")


def test_assigned_weights_are_checked_by_path():
    model = linear()
    for _ in ("before building", "after"):
        with pytest.raises(ValueError, match=r"\(5,\) at 'w'"):
            model.params = {"w": np.ones(5)}
        with pytest.raises(ValueError, match=r"Missing: 'w'\. Unexpected: 'v'"):
            model.params = {"v": np.ones(4)}
        model.params = {"w": np.full(4, 2.0)}
        assert_close(model.predict(X), 2 * X.sum(1))


def test_an_export_runs_where_there_is_only_jax(tmp_path):
    model = linear()
    model.init(X)
    model.export(tmp_path / "f")
    code = (
        "import sys, jax.export, numpy;"
        "f = jax.export.deserialize(bytearray(open(sys.argv[1], 'rb').read()));"
        "print(f.call(numpy.ones((3, 4), 'f4')), 'adapters' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "f"], text=True)
    assert printed.strip() == "[4. 4. 4.] False"
