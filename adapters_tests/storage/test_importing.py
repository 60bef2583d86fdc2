import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import adapters
from adapters import DamagedFileError
from adapters_tests.storage.helpers import assert_same, blank, entries, flip, holding
from adapters_tests.tools import by_path

W, M = np.arange(6, dtype=np.float32).reshape(2, 3), np.ones(3, np.float32)
MODEL = {"params/a/w": W, "states/m": M}


def fields(arrays):
    """The params and states that have these names."""
    parts = ({n[7:]: a for n, a in arrays.items() if n[:7] == f} for f in ("params/", "states/"))
    return [part or None for part in parts]


def named(model):
    return by_path({"params": model.params, "states": model.states, "ema_params": model.ema_params})


def take(source, like=MODEL, **options):
    """The arrays of a model `like` this once it has loaded the source, and the report."""
    params, states = fields(like)
    report = (model := blank(params or {}, states)).load_weights(source, **options)
    return by_path({"params": model.params, "states": model.states}), report


@pytest.fixture(params=["safetensors", "npz", "dict"])
def written(request, tmp_path):
    def written(arrays):
        path = tmp_path / f"weights.{request.param}"
        if request.param == "dict":
            return arrays
        if request.param == "npz":
            np.savez(path, **arrays)
        else:
            safetensors.numpy.save_file({n: a.copy() for n, a in arrays.items()}, path)
        return path

    return written


@pytest.fixture
def load(written):
    return lambda arrays, like=MODEL, **options: take(written(arrays), like, **options)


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


def test_rename_meets_the_entries_in_their_order():
    arrays = {"z": M, "a": W, "large": np.zeros(2**23, np.uint8), "m": M}
    assert list(entries(arrays)) == ["z", "a", "large", "m"]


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
    assert_same(take(tmp_path / "w.npz")[0], MODEL)


def test_the_factors_of_lora_are_not_missed(written):
    model = adapters.Model(adapters.lora(lambda params, x: x @ params["w"], "w"), params={"w": W})
    model.init(W.T)
    assert model.load_weights(written({"w": -W})) == (["w"], [], [])


def test_params_that_are_one_bare_array(tmp_path):
    holding(W).save(tmp_path / "model")
    for source in (tmp_path / "model", W):
        model = blank(W)
        assert not model.load_weights(source).missing
        assert_same(named(model), {"params": W})


@pytest.mark.parametrize("rename", [None, lambda name, array: (name, array.T)])
def test_a_load_takes_little_more_memory_than_its_arrays(tmp_path, rename):
    arrays = {f"{i}": np.ones((256, 1024), np.float32) for i in range(7)}
    safetensors.numpy.save_file(arrays, tmp_path / "w")
    model = holding(jax.eval_shape(lambda: {n: a.T if rename else a for n, a in arrays.items()}))
    tracemalloc.start()
    try:
        model.load_weights(tmp_path / "w", rename=rename)
        assert tracemalloc.get_traced_memory()[1] < 1.2 * (tmp_path / "w").stat().st_size
    finally:
        tracemalloc.stop()
    assert all(isinstance(array, jax.Array) for array in model.params.values())


def test_raw_key_data_fills_a_typed_key(load):
    model = {"states/key": jax.random.key(5)}
    assert_same(load({"key": np.array([0, 5], np.uint32)}, model)[0], model)


@pytest.mark.parametrize("rename", [None, lambda name, array: (name, array)])
def test_our_own_file(tmp_path, rename):
    path, weights = tmp_path / "model", MODEL | {"states/key": jax.random.key(1)}
    for saves_average, wants_average, average in [
        (True, True, {"ema_params/a/w": W + 1}),
        (True, False, {}),
        (False, True, {"ema_params/a/w": W}),
    ]:
        saved = averaging(*fields(weights)) if saves_average else holding(*fields(weights))
        saved.use_ema = False
        saved.save(path)
        model = blank(*fields(weights), ema=0.5 if wants_average else None)
        model.init(W)
        assert model.load_weights(path, rename=rename) == (["a/w", "key", "m"], [], [])
        assert_same(named(model), weights | average)
    flip(path, path.read_bytes().index(W.tobytes()))
    with pytest.raises(DamagedFileError):
        model.load_weights(path, rename=rename)


def averaging(params, states=None):
    """A model whose average is its params plus 1."""
    (model := holding(params, states, ema=0.5)).init(W)
    model.load_weights(
        {"params": params, "states": states, "ema_params": jax.tree.map(lambda w: w + 1, params)}
    )
    return model


@pytest.mark.parametrize(
    "rename", [{"a": "b"}, {"params/a": "params/b"}, lambda name: name.replace("/a", "/b")]
)
def test_an_average_follows_its_renamed_weight(tmp_path, rename):
    averaging({"a": W}).save(tmp_path / "model")
    (model := blank({"b": W}, ema=0.5)).load_weights(tmp_path / "model", rename=rename)
    assert_same(named(model), {"params/b": W, "ema_params/b": W + 1})


def test_pickled_and_damaged_archives_are_refused(tmp_path):
    path = tmp_path / "weights.npz"
    np.savez(path, m=np.array([{}]))
    with pytest.raises(ValueError, match="pickled"):
        take(path, strict=False)
    np.savez(path, m=np.ones(1000))
    flip(path, 4000)
    with pytest.raises(DamagedFileError, match="npz"):
        entries(path)
