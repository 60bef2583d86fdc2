"""Does training work on this device, and how does `fit` compare with hand-written loops?

    python benchmarks/accelerator.py

Or paste this file into a notebook, as a cell of its own, before any cell has run JAX. It needs JAX,
Flax, Optax and adapters, and adds a PyTorch module if PyTorch is installed. It downloads nothing,
uses the first device, and ends within eight minutes. It fails if a check fails or a contestant
crashes. A ratio that misses its target is only marked.

A peak of memory cannot be reset, so each contestant has a process of its own. They run one at a
time, and this process never starts JAX: a TPU admits one process, and JAX takes most of a GPU.
"""

import contextlib
import functools
import importlib.util
import inspect
import json
import math
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import adapters

BUDGET_SECONDS = 470
TIME_TARGET, MEMORY_TARGET = 1.15, 1.2
# A scan saves only the cost of a call, which a large step hides, and is one more long compilation.
BY_HAND = {"dense": ("jit", "scan"), "transformer": ("jit",), "resnet": ("jit",)}
BY_HAND |= {"text": ("jit",), "pytorch": ("torch",)}
HAS_TORCH = importlib.util.find_spec("torch") is not None
IGNORED, LONGEST = -100, 256

Variables = dict[str, Any]
"""Linen's collections: "params", and "batch_stats" if there are any."""
Train = Callable[[int], object]
"""Trains for so many epochs, and returns when the device has finished."""


class Dense(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        for _ in range(2):
            x = nn.relu(nn.Dense(128)(x))
        return nn.Dense(10)(x)


class ResNet(nn.Module):
    widths: tuple[int, ...]
    activation: Callable[[jax.Array], jax.Array] = nn.relu
    dropout: float = 0.0

    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        def layer(x: jax.Array, width: int, stride: int = 1) -> jax.Array:
            x = nn.Conv(width, (3, 3), stride, use_bias=False)(x)
            return nn.BatchNorm(not training, momentum=0.9)(x)

        for stage, width in enumerate(self.widths):
            if width != x.shape[-1]:
                x = self.activation(layer(x, width, 2 if stage else 1))
            x = self.activation(x + layer(self.activation(layer(x, width)), width))
        return nn.Dense(10)(nn.Dropout(self.dropout, deterministic=not training)(x.mean((1, 2))))


class Transformer(nn.Module):
    vocabulary: int
    width: int
    depth: int

    @nn.compact
    def __call__(self, tokens: jax.Array, training: bool) -> jax.Array:
        places = self.param("places", nn.initializers.normal(), (LONGEST, self.width))
        x = nn.Embed(self.vocabulary, self.width)(tokens) + places[: tokens.shape[1]]
        mask = nn.make_causal_mask(tokens)
        for _ in range(self.depth):
            x += nn.MultiHeadDotProductAttention(self.width // 64)(nn.LayerNorm()(x), mask=mask)
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(self.vocabulary)(nn.LayerNorm()(x))


class Attention(nn.Module):
    implementation: Any

    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        x = x.reshape(len(x), 16, -1)
        operands = (nn.DenseGeneral((2, 16))(x) for _ in range(3))
        out = jax.nn.dot_product_attention(*operands, implementation=self.implementation)
        return nn.Dense(10)(out.reshape(len(x), -1))


def torch_transformer(vocabulary: int, width: int, depth: int) -> Any:
    import torch

    class Causal(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.words, self.head = (
                torch.nn.Embedding(vocabulary, width),
                torch.nn.Linear(width, vocabulary),
            )
            sizes = width, width // 64, 4 * width, 0.0
            self.layers = torch.nn.ModuleList(
                torch.nn.TransformerEncoderLayer(*sizes, batch_first=True, norm_first=True)
                for _ in range(depth)
            )

        def forward(self, tokens: torch.Tensor) -> torch.Tensor:
            x, square = self.words(tokens), tokens.shape[1:] * 2
            later = torch.ones(square, dtype=torch.bool, device=tokens.device).triu(1)
            for layer in self.layers:
                x = layer(x, later, is_causal=True)
            return self.head(x)

    torch.manual_seed(0)
    return Causal()


class Workload(NamedTuple):
    net: Any
    x: Any
    y: Any
    batch_size: int
    optimizer: optax.GradientTransformation = optax.adam(1e-4)

    def model(self, **options: Any) -> adapters.Model:
        return adapters.Model(self.net, "crossentropy", ["accuracy"], self.optimizer, **options)

    def fit(self, model: adapters.Model, **options: Any) -> adapters.History:
        return model.fit(self.x, self.y, batch_size=self.batch_size, verbose=0, **options)


def random_rows(count: int, *shape: int) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(0).standard_normal((count, *shape), np.float32)
    return x, x.reshape(count, -1)[:, :10].argmax(-1).astype(np.int32)


def workload(name: str, small: bool) -> Workload:
    if name == "dense":
        return Workload(Dense(), *random_rows(128 * 256, 64), 128)
    if name == "resnet":
        widths, batch, steps = ((16, 32), 32, 8) if small else ((64, 64, 128, 128, 256), 128, 32)
        return Workload(ResNet(widths), *random_rows(batch * steps, 32, 32, 3), batch)
    # Few, wide blocks compile sooner than many narrow ones with as many weights.
    net, length = (Transformer(1024, 256, 2), 64) if small else (Transformer(12_288, 1024, 6), 256)
    if name == "text":
        return prompts_and_answers(net.clone(vocabulary=8192 if small else 50_257, depth=2))
    tokens = np.random.default_rng(0).integers(net.vocabulary, size=(80, length + 1), dtype="i4")
    net = torch_transformer(net.vocabulary, net.width, net.depth) if name == "pytorch" else net
    return Workload(net, tokens[:, :-1].copy(), tokens[:, 1:].copy(), 8)


def prompts_and_answers(net: Transformer) -> Workload:
    """Random tokens, as long as the examples of benchmarks/text.py. The last third is scored."""
    random = np.random.default_rng(0)
    lengths = random.lognormal(np.log(78), 0.6, 96).clip(12, LONGEST).astype(int)
    x = [random.integers(1, net.vocabulary, length, "i4") for length in lengths]
    y = [np.where(np.arange(len(one)) < len(one) * 2 // 3, IGNORED, np.roll(one, -1)) for one in x]
    return Workload(net, x, y, 8)


class Carry(NamedTuple):
    """What a hand-written loop passes from step to step."""

    variables: Variables
    opt_state: optax.OptState
    sums: jax.Array | np.ndarray


def first_variables(work: Workload) -> Variables:
    return jax.jit(lambda key, x: work.net.init(key, x, False))(jax.random.key(0), work.x[:1])


def first_carry(work: Workload, variables: Variables) -> Carry:
    return Carry(variables, jax.jit(work.optimizer.init)(variables["params"]), np.zeros(2, "f4"))


def step(work: Workload, carry: Carry, x: jax.Array, y: jax.Array, rows: jax.Array) -> Carry:
    def score(params: optax.Params) -> tuple[jax.Array, tuple[Variables, jax.Array]]:
        variables = carry.variables | {"params": params}
        logits, states = work.net.apply(variables, x[rows], True, mutable=["batch_stats"])
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, y[rows]).mean()
        return loss, (states, jnp.stack([loss, (logits.argmax(-1) == y[rows]).mean()]))

    params = carry.variables["params"]
    grads, (states, figures) = jax.grad(score, has_aux=True)(params)
    updates, opt_state = work.optimizer.update(grads, carry.opt_state, params)
    variables = {"params": optax.apply_updates(params, updates), **states}
    return Carry(variables, opt_state, carry.sums + figures)


class Verdict(NamedTuple):
    status: str
    detail: str


def within(error: float, tolerance: float, reference: str) -> Verdict:
    detail = f"differs from {reference} by {error:.1e} (at most {tolerance:.0e})"
    return Verdict("ok" if error <= tolerance else "FAILED", detail)


def weights(model: adapters.Model) -> Variables:
    return jax.tree.map(np.array, {"params": model.params, **model.states})


def distance(a: optax.Params, b: optax.Params) -> float:
    return math.hypot(*jax.tree.leaves(jax.tree.map(lambda a, b: np.linalg.norm(a - b), a, b)))


class Checks:
    """Short runs of a small ResNet, each compared with a run that should give the same weights.

    An accelerator sums in no fixed order, so equal bits cannot be asked for. The activation is
    smooth and the optimizer is SGD, since ReLU's kink and Adam's division magnify such rounding.
    """

    STEPS, BATCH, EPOCHS = 8, 32, 2
    # Rounding in float32 stays far below this. One wrong step, mask or order of rows is far above.
    TOLERANCE = 1e-3

    def __init__(self) -> None:
        data = random_rows(self.STEPS * self.BATCH, 8, 8, 3)
        self.plain = Workload(ResNet((16,), nn.gelu), *data, self.BATCH, optax.sgd(0.05, 0.9))
        self.noisy = self.plain._replace(net=self.plain.net.clone(dropout=0.2))
        self.start = jax.tree.map(np.array, first_variables(self.plain))
        self.step = jax.jit(functools.partial(step, self.plain))
        self.batches = np.arange(len(data[0]), dtype="i4").reshape(self.STEPS, self.BATCH)
        self.unbroken = self.trained(self.noisy)

    def model(self, work: Workload, **options: Any) -> adapters.Model:
        states = {"batch_stats": self.start["batch_stats"]}
        return work.model(params=self.start["params"], states=states, **options)

    def trained(self, work: Workload, **options: Any) -> adapters.Model:
        work.fit(model := self.model(work, **options), epochs=self.EPOCHS)
        return model

    def by_hand(self, batches: np.ndarray) -> Carry:
        carry = first_carry(self.plain, self.start)
        for rows in batches:
            carry = self.step(carry, self.plain.x, self.plain.y, rows)
        return jax.device_get(carry)

    def error(self, model: adapters.Model, expected: Variables) -> float:
        """The worse of the params and the statistics, as a share of how far training moved them."""
        got, start = weights(model), self.start
        return np.max([distance(got[k], v) / distance(start[k], v) for k, v in expected.items()])

    def training(self) -> Verdict:
        history = self.plain.fit(model := self.model(self.plain), shuffle=False)
        hand = self.by_hand(self.batches)
        loss_error = abs(history.history["loss"][0] / (hand.sums[0] / self.STEPS) - 1)
        error = np.max([self.error(model, hand.variables), loss_error])
        return within(error, self.TOLERANCE, "a hand-written loop")

    def resuming(self) -> Verdict:
        """From midway through the second epoch, with dropout and shuffling."""
        first, second = self.model(self.noisy), self.model(self.noisy)
        # From the same weights, a run that ignored the checkpoint would end alike.
        second.params = jax.tree.map(np.zeros_like, self.start["params"])
        with tempfile.TemporaryDirectory() as folder:
            self.noisy.fit(first, max_steps=self.STEPS + 3, checkpoint_dir=folder)
            self.noisy.fit(second, max_steps=self.STEPS * self.EPOCHS, checkpoint_dir=folder)
        return within(self.error(second, weights(self.unbroken)), self.TOLERANCE, "an unbroken run")

    def precision(self, dtype: str) -> Verdict:
        with jax.default_matmul_precision(None):
            model = self.trained(self.noisy, precision=dtype)
        # One bound for both: a device without float16 products may round those to bfloat16.
        return within(self.error(model, weights(self.unbroken)), 5e-2, "float32")

    def remat(self) -> Verdict:
        error = self.error(self.trained(self.noisy, remat=True), weights(self.unbroken))
        return within(error, self.TOLERANCE, "a run without it")

    def export(self) -> Verdict:
        if importlib.util.find_spec("flatbuffers") is None:
            return Verdict("skipped", "flatbuffers is absent; `pip install flatbuffers` to check")
        with tempfile.TemporaryDirectory() as folder:
            self.unbroken.export(file := Path(folder, "model.jax"))
            served = jax.export.deserialize(bytearray(file.read_bytes()))
        x = self.noisy.x[:5]
        expected = self.unbroken.predict(x, verbose=0)
        error = distance(np.asarray(served.call(x)), expected) / np.linalg.norm(expected)
        return within(error, self.TOLERANCE, "`predict`")

    def attention(self) -> Verdict:
        if jax.default_backend() != "gpu":
            return Verdict("skipped", "cuDNN needs a GPU")
        plain, fused = (self.plain._replace(net=Attention(kind)) for kind in ("xla", "cudnn"))
        start = first_variables(plain)["params"]
        models = plain.model(params=start), fused.model(params=start, precision="bfloat16")
        with jax.default_matmul_precision(None):
            for model in models:
                plain.fit(model, epochs=self.EPOCHS)
        expected, got = (model.params for model in models)
        return within(distance(got, expected) / distance(start, expected), 5e-2, "plain attention")

    def pytorch(self) -> Verdict:
        """A step in bfloat16, in which a GPU takes cuDNN's attention."""
        if not HAS_TORCH:
            return Verdict("skipped", "PyTorch is absent")
        import torch

        net, tokens = (
            torch_transformer(64, 64, 1),
            np.random.default_rng(0).integers(64, size=(8, 33)),
        )
        work = Workload(net, tokens[:, :-1], tokens[:, 1:], 8, optax.sgd(1))
        with jax.default_matmul_precision(None):
            work.fit(model := work.model(precision="bfloat16"))
            with contextlib.redirect_stdout(None):
                is_fused = "dot_product_attention" in str(model.inspect(work.x, work.y).jaxpr)
        logits = net(torch.tensor(work.x)).flatten(0, 1)
        torch.nn.functional.cross_entropy(logits, torch.tensor(work.y).flatten()).backward()
        pairs = zip(net.parameters(), model.to_module().parameters(), strict=True)
        got = [(old - new).detach().numpy() for old, new in pairs]
        expected = [weight.grad.numpy() for weight in net.parameters()]
        error = distance(got, expected) / math.hypot(*map(np.linalg.norm, expected))
        return within(error, 5e-2, f"PyTorch, {'with' if is_fused else 'without'} cuDNN,")

    def spoiled(self, batch: int) -> Workload:
        x = self.plain.x.copy()
        x[batch * self.BATCH, 0, 0, 0] = np.nan
        return self.plain._replace(x=x)

    def nan_raises(self) -> Verdict:
        model = self.trained(self.plain)  # So that the momentum has something to lose.
        before = jax.tree.map(np.array, (weights(model), model.opt_state, model.step))
        try:
            self.spoiled(0).fit(model, shuffle=False)
        except adapters.NonFiniteError:
            after = jax.device_get((weights(model), model.opt_state, model.step))
            return within(distance(after, before), 0, "the state before it")
        return Verdict("FAILED", "`fit` did not raise NonFiniteError")

    def nan_is_skipped(self) -> Verdict:
        self.spoiled(3).fit(model := self.model(self.plain, on_nonfinite="skip"), shuffle=False)
        hand = self.by_hand(np.delete(self.batches, 3, axis=0))
        return within(
            self.error(model, hand.variables), self.TOLERANCE, "a loop without that batch"
        )


def check() -> None:
    """Print a line for each check, and fail if any does."""
    device = jax.local_devices()[0]
    versions = ", ".join(f"{lib.__name__} {lib.__version__}" for lib in (jax, flax, optax))
    print(f"On {device.device_kind}, with {versions}\n", flush=True)
    # By default a GPU multiplies float32 as TF32 and a TPU as bfloat16. Tolerances wide enough for
    # that would hide real faults, so only the 16-bit runs and the timings keep the default.
    jax.config.update("jax_default_matmul_precision", "highest")
    checks, statuses = Checks(), []
    for name, run in {
        "training": checks.training,
        "resuming": checks.resuming,
        "bfloat16": lambda: checks.precision("bfloat16"),
        "float16": lambda: checks.precision("float16"),
        "attention": checks.attention,
        "PyTorch": checks.pytorch,
        "remat": checks.remat,
        "export": checks.export,
        "NaN, raised": checks.nan_raises,
        "NaN, skipped": checks.nan_is_skipped,
    }.items():
        try:
            verdict = run()
        except Exception as error:  # The other checks still tell something.
            traceback.print_exc()
            verdict = Verdict("FAILED", f"raised {type(error).__name__}")
        print(f"{verdict.status:<8}{name:<14}{verdict.detail}", flush=True)
        statuses.append(verdict.status)
    sys.exit("FAILED" in statuses)


def with_fit(name: str, work: Workload) -> Train:
    if name == "text":
        loss = adapters.losses.Crossentropy(ignore_label=IGNORED)
        model = adapters.Model(work.net, loss, optimizer=work.optimizer, pad=0)
    else:
        model = work.model(precision="bfloat16" if name == "pytorch" and has_gpu() else None)
    return lambda epochs: work.fit(model, epochs=epochs, shuffle=name != "text")


def has_gpu() -> bool:
    return os.environ["JAX_PLATFORMS"] == "cuda"


def with_padding(work: Workload) -> Train:
    """Each batch is padded to its longest example, in steps of 32."""

    def padded(rows: list[np.ndarray], fill: int) -> jax.Array:
        length = -(-max(map(len, rows)) // 32) * 32
        return jnp.array([np.pad(r, (0, length - len(r)), constant_values=fill) for r in rows])

    def loss(params: optax.Params, x: jax.Array, y: jax.Array) -> jax.Array:
        logits = work.net.apply({"params": params}, x, True)
        each = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(y, 0))
        return each.mean(where=y != IGNORED)

    @functools.partial(jax.jit, donate_argnums=0)
    def call(state: Any, x: jax.Array, y: jax.Array) -> Any:
        updates, opt_state = work.optimizer.update(jax.grad(loss)(state[0], x, y), *state[::-1])
        return optax.apply_updates(state[0], updates), opt_state

    spans = [slice(at, at + work.batch_size) for at in range(0, len(work.x), work.batch_size)]
    batches = [(padded(work.x[rows], 0), padded(work.y[rows], IGNORED)) for rows in spans]
    carry = first_carry(work, first_variables(work._replace(x=batches[0][0])))
    state = carry.variables["params"], carry.opt_state

    def train(epochs: int) -> None:
        nonlocal state
        for x, y in batches * epochs:
            state = call(state, x, y)
        jax.block_until_ready(state)

    return train


def with_torch(work: Workload) -> Train:
    """PyTorch's own loop, under autocast on a GPU."""
    import torch

    device = "cuda" if has_gpu() else "cpu"
    net, (x, y) = work.net.to(device), (torch.tensor(a).long().to(device) for a in work[1:3])
    optimizer = torch.optim.Adam(net.parameters(), 1e-4, fused=True)

    def train(epochs: int) -> None:
        for _ in range(epochs):
            for rows in torch.randperm(len(x), device=device).split(work.batch_size):
                with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                    logits = net(x[rows]).flatten(0, 1)
                    loss = torch.nn.functional.cross_entropy(logits, y[rows].flatten())
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            loss.item()

    return train


def with_loop(work: Workload, scans: bool) -> Train:
    """One call a step or one an epoch, with donated buffers and the data on the device."""
    x, y, random = jnp.asarray(work.x), jnp.asarray(work.y), np.random.default_rng(0)
    carry = first_carry(work, first_variables(work))

    def epoch(carry: Carry, x: jax.Array, y: jax.Array, order: jax.Array) -> Carry:
        return jax.lax.scan(lambda c, rows: (step(work, c, x, y, rows), None), carry, order)[0]

    call = jax.jit(epoch if scans else functools.partial(step, work), donate_argnums=0)

    def train(epochs: int) -> None:
        nonlocal carry
        for _ in range(epochs):
            order = random.permutation(len(x)).astype("i4").reshape(-1, work.batch_size)
            carry = carry._replace(sums=jax.device_put(np.zeros(2, "f4")))
            for rows in [order] if scans else order:
                carry = call(carry, x, y, rows)
            jax.device_get(carry.sums)

    return train


def peak_bytes(contestant: str) -> float:
    """The most memory that this process has held, or NaN where the system does not say."""
    if contestant == "torch" and has_gpu():
        return sys.modules["torch"].cuda.max_memory_allocated()
    if os.environ["JAX_PLATFORMS"] != "cpu":
        device = jax.local_devices()[0]
        stats = device.memory_stats() or {}
        # A TPU counts a program's temporaries as reserved, and not as in use.
        reserved = stats.get("peak_bytes_reserved", 0) if device.platform == "tpu" else 0
        return stats.get("peak_bytes_in_use", math.nan) + reserved
    status = Path("/proc/self/status")
    _, found, rest = (status.read_text() if status.exists() else "").partition("VmHWM:")
    return 1024 * int(rest.split()[0]) if found else math.nan


def measure(name: str, contestant: str) -> None:
    """Print milliseconds a step, MB at the peak, and seconds to the end of the first epoch."""
    # With a cache, one contestant could be spared the compiler's time and memory.
    jax.config.update("jax_enable_compilation_cache", False)
    work = workload(name, small=os.environ["JAX_PLATFORMS"] == "cpu")
    before, start = peak_bytes(contestant), time.perf_counter()
    loop = functools.partial(with_loop, scans=contestant == "scan")
    by_hand = {"text": with_padding, "pytorch": with_torch}.get(name, loop)
    train = with_fit(name, work) if contestant == "fit" else by_hand(work)
    train(1)
    warm, epochs, times = time.perf_counter(), 1, []
    while len(times) < 2 or time.perf_counter() < warm + 3:
        began = time.perf_counter()
        train(epochs)
        times.append((time.perf_counter() - began) / epochs)
        epochs = math.ceil(0.5 / min(times))
    steps = len(work.x) // work.batch_size
    print(
        json.dumps(
            [1e3 * min(times) / steps, (peak_bytes(contestant) - before) / 1e6, warm - start]
        )
    )


def in_child(deadline: float, platform: str, *job: str) -> subprocess.CompletedProcess[str]:
    """Run a job in a new process, which is killed at the deadline with `TimeoutExpired`."""
    with tempfile.TemporaryDirectory() as folder:
        # A notebook's cell has no file, but `inspect` finds its lines all the same.
        script = Path(folder, "accelerator.py")
        script.write_text("".join(inspect.findsource(in_child)[0]), "utf-8")
        return subprocess.run(
            [sys.executable, script, "--job", *job],
            capture_output=True,  # A notebook does not show what a child process prints.
            text=True,
            timeout=max(0, deadline - time.monotonic()),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_PLATFORMS": platform},
        )


def judged(ratio: float, target: float) -> str:
    return f"{ratio:.2f}" + (" **miss**" if ratio > target else "")


def compare(name: str, deadline: float, platform: str) -> bool:
    """Print a network's rows of the table, and return whether no contestant crashed."""
    results = []
    for contestant in (*BY_HAND[name], "fit"):
        child = in_child(deadline, platform, name, contestant)
        if child.returncode:
            print(f"\nFAILED: {name}, {contestant}, with code {child.returncode}\n{child.stderr}")
            return False
        ms, peak, first = json.loads(child.stdout.splitlines()[-1])
        cells = [name, contestant, f"{first:.1f}", f"{ms:.3f}", f"{peak:,.1f}", "", ""]
        if contestant == "fit":
            best_ms, least = np.min(results, axis=0)
            cells[-2:] = judged(ms / best_ms, TIME_TARGET), judged(peak / least, MEMORY_TARGET)
        results.append((ms, peak))
        print(f"| {' | '.join(cells)} |", flush=True)
    return True


def find_platform() -> None:
    """Print the platform, and whether PyTorch can run on it too."""
    name = jax.default_backend()
    if name == "gpu":
        name = "cuda" if "cuda" in jax.devices()[0].client.platform_version else "rocm"
    has_cuda = HAS_TORCH and name == "cuda" and importlib.import_module("torch").cuda.is_available()
    print(json.dumps([name, has_cuda or (HAS_TORCH and name == "cpu")]))


def main() -> None:
    deadline = time.monotonic() + BUDGET_SECONDS
    print("Checking...", flush=True)
    try:
        # All else runs with that platform alone, so that nothing can lean on a CPU backend.
        found = in_child(deadline, os.environ.get("JAX_PLATFORMS", ""), "platform")
        platform, torch_runs = json.loads(found.stdout or sys.exit(found.stderr))
        child = in_child(deadline, platform, "check")
    except subprocess.TimeoutExpired as late:
        sys.exit(f"{(late.stdout or b'').decode()}The checks did not end in {BUDGET_SECONDS} s.")
    print(child.stdout + (child.stderr if child.returncode else ""))
    print(
        "A peak includes the compiler's own memory on a CPU, and its trials of kernels on a GPU.\n"
        f"Ratios are over the best by hand; the targets are {TIME_TARGET} and {MEMORY_TARGET}.\n\n"
        "| network | loop | first epoch, s | ms a step | peak, MB | time ratio | memory ratio |\n"
        "|---|---|---|---|---|---|---|",
        flush=True,
    )
    passed = child.returncode == 0
    try:
        for name in (name for name in BY_HAND if name != "pytorch" or torch_runs):
            passed &= compare(name, deadline, platform)
    except subprocess.TimeoutExpired:
        print(f"\nOut of time at {name}. To measure the rest, raise BUDGET_SECONDS.")
    if not passed:
        sys.exit("Something failed; see above.")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--job", "platform"]:
            find_platform()
        case ["--job", "check"]:
            check()
        case ["--job", name, contestant]:
            measure(name, contestant)
        case _:  # A notebook's kernel has arguments of its own.
            main()
