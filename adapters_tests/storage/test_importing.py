import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from adapters import DamagedFileError
from adapters._core.trees import shapes_of
from adapters._storage.importing import import_weights
from adapters._storage.writing import save
from adapters_tests.storage.helpers import assert_same, flip

W, M = np.arange(6, dtype=np.float32).reshape(2, 3), np.ones(3, np.float32)
MODEL = {"params/a/w": W, "states/m": M}


@pytest.fixture(params=["safetensors", "npz"])
def load(request, tmp_path):
    def load(arrays, model=MODEL, strict=True, rename=None):
        path = tmp_path / f"weights.{request.param}"
        if request.param == "npz":
            np.savez(path, **arrays)
        else:
            safetensors.numpy.save_file({n: a.copy() for n, a in arrays.items()}, path)
        return import_weights(path, shapes_of(model), strict=strict, rename=rename)

    return load


def test_bare_and_prefixed_names(load):
    arrays, report = load({"a/w": W, "states/m": M})
    assert_same(arrays, MODEL)
    assert report == (["a/w", "m"], [], [])


def test_missing_and_unused_names(load):
    assert load({"a/w": W, "x": M}, strict=False)[1] == (["a/w"], ["m"], ["x"])
    with pytest.raises(ValueError, match=r"Missing.*'m'.*Unused.*'x'.*strict=False"):
        load({"a/w": W, "x": M})


@pytest.mark.parametrize(
    "rename",
    [
        {"a.w": "a/w", "junk": None},
        lambda name: None if name == "junk" else name.replace(".", "/"),
        lambda name, array: None if name == "junk" else name.replace(".", "/"),
    ],
)
def test_renaming_and_dropping(load, rename):
    assert_same(load({"a.w": W, "m": M, "junk": M}, rename=rename)[0], MODEL)


def test_a_wrong_shape_is_always_an_error_and_rename_can_fix_it(load):
    with pytest.raises(ValueError, match=r"\(3, 2\).*needs \(2, 3\).*array\.T"):
        load({"a/w": W.T}, strict=False)
    assert_same(load({"a/w": W.T, "m": M}, rename=lambda n, a: (n, a.T))[0], MODEL)


def test_unclear_names_are_errors(load):
    with pytest.raises(ValueError, match="ambiguous"):
        load({"m": M}, {"params/m": M, "states/m": M})
    with pytest.raises(ValueError, match="land on 'states/m'"):
        load({"m": M, "states/m": M}, strict=False)
    with pytest.raises(ValueError, match="key 'a/ww', which is not in the file"):
        load({"a/w": W}, strict=False, rename={"a/ww": "m"})
    with pytest.raises(TypeError, match="rename gave 3"):
        load({"m": M}, rename=lambda name: 3)


@pytest.mark.parametrize(
    ("value", "source", "target"),
    [
        (0.1, "float64", "float32"),
        (0.1, "float32", "bfloat16"),
        (0.1, "bfloat16", "bfloat16"),
        (7, "int64", "int32"),
        (7, "int32", "float32"),
        (1, "uint8", "bool"),
    ],
)
def test_casts(load, value, source, target):
    given = np.array([value], jnp.dtype(source))
    expected = {"params/x": given.astype(jnp.dtype(target))}
    assert_same(load({"x": given}, expected)[0], expected)


@pytest.mark.parametrize(
    ("value", "source", "target"),
    [
        (2**40, "int64", "int32"),
        (-1, "int32", "uint32"),
        (0.5, "float32", "int32"),
        (2**24 + 1, "int32", "float32"),
        (1e6, "float32", "float16"),
        (1j, "complex64", "float32"),
    ],
)
def test_casts_that_change_values_are_refused(load, value, source, target):
    with pytest.raises(ValueError, match=f"{source}.*{target}"):
        load({"x": np.array([value], source)}, {"params/x": np.zeros(1, target)})


def test_raw_key_data_fills_a_typed_key(load):
    model = {"states/key": jax.random.key(5)}
    assert_same(load({"key": np.array([0, 5], np.uint32)}, model)[0], model)


@pytest.mark.parametrize("rename", [None, lambda name, array: (name, array)])
def test_our_own_file(tmp_path, rename):
    path, model = tmp_path / "model", MODEL | {"states/key": jax.random.key(1)}
    averaged = model | {"ema_params/a/w": W + 1}
    for written, wanted, expected in [
        (averaged, averaged, averaged),
        (averaged, model, model),
        (model, averaged, model),
    ]:
        save(path, {"step": np.int32(3), "opt_state/0": W} | written, {})
        arrays, report = import_weights(path, shapes_of(wanted), strict=True, rename=rename)
        assert_same(arrays, expected)
        assert report == (["a/w", "key", "m"], [], [])
    flip(path)
    with pytest.raises(DamagedFileError):
        import_weights(path, shapes_of(model), strict=True, rename=rename)


@pytest.mark.parametrize(
    "rename", [{"a": "b"}, {"params/a": "params/b"}, lambda name: name.replace("/a", "/b")]
)
def test_an_average_follows_its_renamed_weight(tmp_path, rename):
    save(tmp_path / "model", {"params/a": W, "ema_params/a": W + 1}, {})
    model = {"params/b": W, "ema_params/b": W + 1}
    arrays, _ = import_weights(tmp_path / "model", shapes_of(model), strict=True, rename=rename)
    assert_same(arrays, model)


def test_pickled_and_damaged_archives_are_refused(tmp_path):
    path = tmp_path / "weights.npz"
    np.savez(path, m=np.array([{}]))
    with pytest.raises(ValueError, match="pickled"):
        import_weights(path, {}, strict=False, rename=None)
    np.savez(path, m=np.ones(1000))
    flip(path, 4000)
    with pytest.raises(DamagedFileError, match="npz"):
        import_weights(path, {}, strict=False, rename=None)
