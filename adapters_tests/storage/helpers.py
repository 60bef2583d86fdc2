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

from adapters._saving.archive import open_saved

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


def read_all(path):
    saved = open_saved(path)
    return saved.read(saved.shapes)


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
