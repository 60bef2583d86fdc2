"""Files that claim too much, or hold the wrong things, are refused briefly and cheaply."""

import contextlib
import io
import json
import os
import tracemalloc
import zipfile

import numpy as np
import optax
import pytest

import adapters
from adapters import DamagedFileError, nn
from adapters_tests.storage.helpers import Keeper, editing, join_file, signed, split_file, train
from adapters_tests.tools import linear, points, same_bits

X, _ = points(8)
ENTRY = {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}
LOUD = "\x1b[2J\n" * 1000


@contextlib.contextmanager
def little_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 4e6
    finally:
        tracemalloc.stop()


@contextlib.contextmanager
def refused(kind=DamagedFileError, match=None):
    with little_memory(), pytest.raises(kind, match=match) as caught:
        yield
    assert len(str(caught.value)) < 2000 and str(caught.value).isprintable()


def layer():
    return adapters.Model(nn.Linear(2), "mse", optimizer=optax.sgd(0.1))


@pytest.fixture
def path(tmp_path):
    model = layer()
    model.init(X)
    model.save(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize(
    "header",
    [
        "[" * 200_000,
        '{"w":' * 300 + "1" + "}" * 300,
        [["w", ENTRY]],
        None,
        {"__metadata__": [["a", "b"]], "w": ENTRY},
        {"w": ENTRY | {"shape": [1] * 3000}},
        {"w": ENTRY, "v": ENTRY | {"shape": [0, 2**62, 2**62], "data_offsets": [4, 4]}},
        {"w": ENTRY | {"data_offsets": [0, 4, 8]}},
        {LOUD: ENTRY | {"dtype": LOUD}},
        signed({"w": ENTRY}, "[" * 200_000),
        signed({"w": ENTRY}, {"version": 0}),
    ],
    ids=lambda header: ascii(header)[:30],
)
def test_odd_headers(tmp_path, header):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    (tmp_path / "f").write_bytes(len(text).to_bytes(8, "little") + text + bytes(4))
    with refused():
        linear().load_weights(tmp_path / "f")


def test_names_from_a_file_stay_short_text(tmp_path):
    names = [f"{i}{LOUD}" for i in range(40)]
    np.savez(tmp_path / "f.npz", **dict.fromkeys(names, X))
    with refused(ValueError, r"Unused.*\\x1b"):
        linear().load_weights(tmp_path / "f.npz")


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with refused(ValueError, "special file"):
        linear().load(tmp_path / "pipe")


def npy(shape, descr="<f4", data=b""):
    start = io.BytesIO()
    np.lib.format.write_array_header_2_0(
        start, {"shape": shape, "descr": descr, "fortran_order": False}
    )
    return start.getvalue() + data


def archive(path, entries, method=zipfile.ZIP_DEFLATED, claimed=None):
    with zipfile.ZipFile(path, "w", method, compresslevel=1) as file:
        for name, data in entries.items():
            file.writestr(f"{name}.npy", data)
            file.infolist()[-1].file_size = claimed or len(data)
    return path


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (npy((10**12,)), {}),
        (npy((10**12,)), {"claimed": len(npy((10**12,))) + 4 * 10**12}),
        (npy((1,) * 3000, data=bytes(4)), {}),
        (npy((4,), "|V1000000000"), {}),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff", {}),
        (b"\x93NUMPY\x01\x00\x00\x20" + b"-" * 0x2000, {}),
        (npy((4,), data=bytes(16)), {"method": zipfile.ZIP_BZIP2}),
    ],
    ids=["header", "directory", "axes", "dtype", "length", "nested", "method"],
)
def test_archives_that_claim_too_much(tmp_path, data, options):
    with refused(match="npz"):
        linear().load_weights(archive(tmp_path / "f", {"w": data}, **options))


def test_only_the_entries_that_fit_are_inflated(tmp_path):
    model, zeros = linear(), bytes(8_000_000)
    entries = {"w": npy((4,), data=bytes(16)), "long": npy((2_000_000,), data=zeros)}
    path = archive(tmp_path / "f", entries | {"wide": npy((4,), "|V2000000", zeros)})
    with refused(ValueError, "Unused"):
        model.load_weights(path)
    for name, match in [("long", "has shape"), ("wide", "has dtype")]:
        with refused(ValueError, match):
            model.load_weights(path, strict=False, rename={"w": None, name: "w"})
    with little_memory():
        assert model.load_weights(path, strict=False).loaded == ["w"]
    assert not model.params["w"].any()


@pytest.mark.parametrize(
    "key", ["inputs", "columns", "use_ema", "has_optimizer", "frozen", "accumulating"]
)
def test_meta_must_have_its_keys_and_may_have_more(path, key):
    with editing(path) as manifest:
        manifest["meta"]["new"] = [1]
    layer().load(path)
    for change in (lambda meta: meta.update({key: LOUD}), lambda meta: meta.pop(key)):
        with editing(path) as manifest:
            change(manifest["meta"])
        for load in (layer().load, layer().load_weights):
            with refused(match=key):
                load(path)


def test_a_file_that_is_not_a_models_is_refused_by_load(path):
    join_file(path, signed({}, {"version": 3, "arrays": [], "meta": {"columns": 3}}), b"")
    with refused(match="lacks"):
        layer().load(path)


@pytest.mark.parametrize(
    ("shape", "match"), [([10**12, 4], "claims"), ([8, 10**9], "has shape"), ([], "cannot take")]
)
def test_inputs_that_the_weights_do_not_bear_out_build_nothing(path, shape, match):
    with editing(path) as manifest:
        manifest["meta"]["inputs"]["tuple"][0]["shape"] = shape
    model = layer()
    with refused(ValueError, match):
        model.load_weights(path)
    assert model.params is None


def test_the_rows_of_the_inputs_take_no_memory(path):
    expected, model = layer(), layer()
    expected.load(path)
    with editing(path) as manifest:
        manifest["meta"]["inputs"]["tuple"][0]["shape"] = [10**10, 4]
    with little_memory():
        model.load_weights(path)
    assert same_bits(model.params, expected.params)


@pytest.mark.parametrize(
    "value",
    [
        {},
        {LOUD: 1},
        {"dict": []},
        {"tuple": "ab"},
        {"jax": "absent"},
        [{"numpy": "a"}, {"numpy": "a"}],
        {"inline": ["object", [1], "AAAAAAAAAAA="]},
        {"inline": ["(9999999,)f4", [0], ""]},
        {"inline": ["float32", [10**12], "AAAAAA=="]},
        {"inline": ["float32", [-1], "AAAAAA=="]},
        {"inline": ["uint8", [0], "é"]},
        {"scalar": ["<U1", [], "/////w=="]},
        json.loads("[" * 300 + "]" * 300),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_malformed_packed_values(tmp_path, value):
    train(tmp_path, 1, Keeper({"a": np.ones(100)}))
    [path], model = tmp_path.glob("checkpoint-*"), linear()
    value = json.loads(json.dumps(value).replace('"a"', '"run/callbacks/Keeper/0/a"'))
    edit_meta(
        path,
        lambda meta: meta["run"]["dict"]["callbacks"]["dict"].update(
            Keeper=[{"dict": {"a": value}}]
        ),
    )
    with (
        pytest.warns(UserWarning, match="Passing over") as caught,
        refused(match="Every checkpoint"),
    ):
        train(tmp_path, 2, Keeper(), model=model)
    assert len(text := str(caught[0].message)) < 2000 and text.isprintable()


def test_what_could_not_be_read_back_is_not_saved(tmp_path):
    with pytest.raises(ValueError, match="nest deeper"):
        train(tmp_path, 1, Keeper({"state": json.loads("[" * 260 + "]" * 260)}))


@pytest.mark.parametrize(
    "harm",
    [
        lambda path: path.write_bytes(path.read_bytes().replace(b'version\\":3', b'version\\":4')),
        lambda path: edit_meta(path, lambda meta: meta.pop("run")),
        lambda path: edit_meta(path, lambda meta: meta["run"]["dict"].update(totals={"jax": "?"})),
        lambda path: edit_meta(path, lambda meta: meta["run"]["dict"].update(epoch=-1)),
    ],
)
def test_resuming_falls_back_from_an_odd_checkpoint(tmp_path, harm):
    options = {"epochs": 2, "checkpoint_dir": tmp_path, "verbose": 0}
    model, resumed = linear(), linear()
    model.fit(X, X[:, 0], **options)
    harm(max(tmp_path.glob("checkpoint-*")))
    with pytest.warns(UserWarning, match="Passing over"):
        resumed.fit(X, X[:, 0], **options)
    assert same_bits(resumed.params, model.params)


def edit_meta(path, change):
    with editing(path) as manifest:
        change(manifest["meta"])


@pytest.mark.parametrize("checksum", [None, "sha256:00"])
def test_a_sound_file_of_a_newer_version_is_not_damage(path, checksum):
    with editing(path) as manifest:
        manifest["version"] = 4
    header, body = split_file(path)
    header["__metadata__"] |= {"adapters.checksum": checksum} if checksum else {}
    join_file(path, header, body)
    with pytest.raises(ValueError, match=r"version 4.*upgrade") as caught:
        layer().load(path)
    assert caught.type is ValueError
