import contextlib
import json
import subprocess
import sys
import textwrap
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import adapters
from adapters_tests.tools import by_path, linear, points

X, _ = points(8)
ODD_NAME = "my modèle [v1] *?{a}%20#"
DTYPES = [
    *("bool", "int8", "uint16", "int32", "int4", "bfloat16", "float16", "float32", "complex64"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e3m4"),
]


def noise(dtype, shape=(8, 4)):
    """Random bits, so that floats include NaNs with payloads and subnormals."""
    dtype, rng = jnp.dtype(dtype), np.random.default_rng(0)
    top = {"bool": 2, "int4": 8}.get(dtype.name, 256)
    return rng.integers(0, top, (*shape, dtype.itemsize), np.uint8).view(dtype)[..., 0]


def bits(array):
    is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    data = np.asarray(jax.random.key_data(array) if is_key else array)
    return str(array.dtype), array.shape, data.tobytes()


def assert_same(got, expected):
    assert {n: bits(a) for n, a in got.items()} == {n: bits(a) for n, a in expected.items()}


def holding(params, states=None, **options):
    """A model that has these weights, and does nothing with them."""
    if states is None:
        return adapters.Model(lambda params, x: x, params=params, **options)
    return adapters.Model(lambda params, states, x: x, params=params, states=states, **options)


def blank(params, states=None, **options):
    return holding(*jax.tree.map(jnp.zeros_like, (params, states)), **options)


def loaded(path, like, method="load"):
    """The params at `path` by their own paths, as a model with params `like` these takes them."""
    getattr(model := blank(like), method)(path)
    return by_path(model.params)


def entries(source):
    """All that `load_weights` finds in a source, by name."""
    found = {}

    def note(name, array):
        found[name] = array
        return ("w", X) if len(found) == 1 else None  # A call must load something.

    holding({"w": X}).load_weights(source, rename=note)
    return found


class Keeper(adapters.callbacks.Callback):
    """Has any state for a checkpoint to keep."""

    def __init__(self, state=None):
        super().__init__()
        self.state = state or {}

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state


def train(folder, epochs, *callbacks, model=None):
    """Fit with one step and one checkpoint an epoch. Return the epochs that were run."""
    ran, model = [], model or linear()
    note = adapters.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: ran.append(epoch))
    options = {"checkpoint_dir": folder, "callbacks": [note, *callbacks], "verbose": 0}
    model.fit(X, X[:, 0], epochs=epochs, **options)
    return ran


def round_trip(state, folder):
    """A callback's state, as a resumed run gets it back."""
    train(folder, 1, Keeper(state))
    train(folder, 2, keeper := Keeper())
    return keeper.state


def meta_of(path):
    return manifest_of(split_file(path)[0])["meta"]


def flip(path, position=-1):
    data = bytearray(path.read_bytes())
    data[position] ^= 0x10
    path.write_bytes(data)


def split_file(path):
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:start]), data[start:]


def join_file(path, header, body):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + body)


def run_python(code, *args):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, args)],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def manifest_of(header):
    return json.loads(header["__metadata__"]["adapters.manifest"])


def signed(header, manifest):
    """The header with this manifest, which may be text already, and a checksum that matches."""
    text = manifest if isinstance(manifest, str) else json.dumps(manifest)
    checksum = f"crc32:{zlib.crc32(text.encode()):08x}"
    return header | {"__metadata__": {"adapters.manifest": text, "adapters.checksum": checksum}}


@contextlib.contextmanager
def editing(path):
    """Give the manifest of a file to change, and write it back as if it had been saved so."""
    header, body = split_file(path)
    manifest = manifest_of(header)
    yield manifest
    join_file(path, signed(header, manifest), body)
