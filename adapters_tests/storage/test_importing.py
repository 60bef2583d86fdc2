import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from adapters import DamagedFileError
from adapters._core.trees import shapes_of
from adapters._pretrained.load_weights import import_weights
from adapters._saving.archive import save
from adapters_tests.storage.helpers import assert_same, flip

W, M = np.arange(6, dtype=np.float32).reshape(2, 3), np.ones(3, np.float32)
MODEL = {"params/a/w": W, "states/m": M}


@pytest.fixture(params=["safetensors", "npz", "dict"])
def load(request, tmp_path):
    def load(arrays, model=MODEL, strict=True, rename=None, **options):
        path = tmp_path / f"weights.{request.param}"
        if request.param == "dict":
            path = arrays
        elif request.param == "npz":
            np.savez(path, **arrays)
        else:
            safetensors.numpy.save_file({n: a.copy() for n, a in arrays.items()}, path)
        return import_weights(path, shapes_of(model), strict=strict, rename=rename, **options)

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


@pytest.mark.parametrize("form", [dict, list])
def test_rename_can_split_an_entry(load, form):
    model = {"params/q": W[0], "params/k": W[1]}

    def split(name, array):
        return form([("q", array[0]), ("k", array[1]), (None, array), ("v", array)])

    arrays, report = load({"qk": W}, model, strict=False, rename=split)
    assert_same(arrays, model)
    assert report == (["k", "q"], [], ["v"])
    with pytest.raises(TypeError, match=r"rename gave \['q', 'k'\].*list of pairs"):
        load({"qk": W}, model, rename=lambda name, array: ["q", "k"])


def test_rename_meets_the_entries_in_their_order_but_for_the_very_large():
    seen, arrays = [], {"z": M, "a": W, "large": np.zeros(2**23, np.uint8), "m": M}
    import_weights(arrays, {}, rename=lambda name, array: seen.append(name))
    assert seen == ["large", "z", "a", "m"]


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
        (0.1, "bfloat16", "float32"),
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


def test_an_archive_may_have_any_order_of_axes_and_bytes(tmp_path):
    np.savez_compressed(tmp_path / "w.npz", **{"a/w": np.asfortranarray(W), "m": M.astype(">f4")})
    assert_same(import_weights(tmp_path / "w.npz", shapes_of(MODEL))[0], MODEL)


def test_optional_targets_are_not_missed(load):
    assert load({"a/w": W}, optional=["states/m"])[1] == (["a/w"], [], [])
    assert load({"a/w": W, "m": M}, optional=["states/m"])[1] == (["a/w", "m"], [], [])


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"a": M}, {"a": M, "b": M}),
        ({"alias": M}, {"a": M, "b": M}),
        ({"b": M * np.nan, "params/alias": M * np.nan}, {"a": M * np.nan, "b": M * np.nan}),
        ({"a": M, "b": -M}, {"a": M, "b": -M}),
        ({"a": M, "b": -M, "alias": -M}, {"a": M, "b": -M}),
    ],
)
def test_any_name_of_a_tied_weight_fills_its_copies(load, given, expected):
    model = {f"params/{path}": array for path, array in expected.items()}
    arrays, report = load(given, model, tied=[("alias", "a", "b")])
    assert_same(arrays, model)
    assert report == (["a", "b"], [], [])


@pytest.mark.parametrize("paths", ["a", "ab"])
def test_different_values_cannot_share_a_tied_weight(load, paths):
    with pytest.raises(ValueError, match=r"'a' and 'c'.*different values.*rename=\{'c': None"):
        load({"a": M, "c": -M}, {f"params/{path}": M for path in paths}, tied=[tuple("abc")])


def test_the_average_of_a_tied_weight_fills_the_averages(tmp_path):
    save(tmp_path / "model", {"params/alias": W, "ema_params/alias": -W}, {})
    model = {"params/a": W, "params/b": W, "ema_params/a": -W, "ema_params/b": -W}
    arrays, _ = import_weights(tmp_path / "model", shapes_of(model), tied=[("a", "b", "alias")])
    assert_same(arrays, model)


def test_params_that_are_one_bare_array(tmp_path):
    save(tmp_path / "model", {"params": W}, {})
    for source in (tmp_path / "model", W):
        arrays, report = import_weights(source, shapes_of({"params": W, "ema_params": W}))
        assert_same(arrays, {"params": W})
        assert not report.missing


@pytest.mark.parametrize("rename", [None, lambda name, array: (name, array.T)])
def test_a_load_takes_little_more_memory_than_its_arrays(tmp_path, rename):
    arrays = {f"{i}": np.ones((256, 1024), np.float32) for i in range(6)}
    arrays["last"] = np.ones((1100, 1100), np.float32)
    safetensors.numpy.save_file(arrays, tmp_path / "w")
    targets = shapes_of({f"params/{n}": a.T if rename else a for n, a in arrays.items()})
    tracemalloc.start()
    try:
        loaded, _ = import_weights(tmp_path / "w", targets, rename=rename)
        assert tracemalloc.get_traced_memory()[1] < 1.2 * (tmp_path / "w").stat().st_size
    finally:
        tracemalloc.stop()
    assert all(isinstance(array, jax.Array) for array in loaded.values())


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
