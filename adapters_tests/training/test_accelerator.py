"""The loop as an accelerator runs it. Here a CPU stands in, through the one place that asks."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters._jaxpr import compile_cache
from adapters._runtime import engine, steps_per_call
from adapters_tests.tools import (
    Crash,
    CrashAt,
    assert_close,
    batches,
    classifier,
    equations,
    linear,
    points,
    same_bits,
    weights,
)
from adapters_tests.zoo import function

X, Y = points(83)
T = X @ np.array([1, -2, 0.5, 3], "f4")


@pytest.fixture
def accelerate(monkeypatch):
    return lambda: monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


@pytest.fixture
def programs(monkeypatch):
    """The traced form of each program that is called, by name."""
    traced, call = {}, compile_cache.CachedJit.__call__

    def watched(shared, *arguments):
        own = shared._own  # noqa: SLF001
        traced.setdefault(own.__name__, []).append(own.trace(*arguments).jaxpr)
        return call(shared, *arguments)

    monkeypatch.setattr(compile_cache.CachedJit, "__call__", watched)
    return traced


def outcome(family=function, **options):
    model = classifier(family, 0.3, **options)
    history = model.fit(X, Y, batch_size=4, epochs=2, validation_data=(X[:20], Y[:20]), verbose=0)
    return history.history, weights(model), model.predict(X[:80], batch_size=4)


@pytest.mark.costly
def test_every_family_ends_as_on_a_cpu(family, accelerate):
    expected = outcome(family)
    accelerate()
    assert_close(outcome(family), expected, 1e-4)


def test_no_program_asks_the_host_whether_to_go_on(accelerate, programs):
    options = {"accumulate_steps": 4, "ema": 0.9, "steps_per_execution": 20}
    expected = outcome(**options)
    programs.clear()
    accelerate()
    assert_close(outcome(**options), expected)
    for kind in ("train", "test", "predict"):
        used = {e.primitive.name for jaxpr in programs[kind] for e, _ in equations(jaxpr)}
        assert "scan" in used and not used & {"while", "cond"}
    assert len(programs["train"]) == 2 * (2 + 1)  # 10 batches and 10, and the short one.


@pytest.mark.bits
@pytest.mark.costly
def test_any_chunking_and_a_resumed_run_give_the_same_bits(accelerate, tmp_path):
    def run(*callbacks, **options):
        model = classifier(function, 0.3)
        fit = {"batch_size": 4, "epochs": 3, "verbose": 0, "callbacks": list(callbacks)}
        return model.fit(X[:76], Y[:76], **fit, **options).history, weights(model)

    accelerate()
    with pytest.raises(Crash):
        run(CrashAt(1, 7), checkpoint_dir=tmp_path)
    assert same_bits(run(checkpoint_dir=tmp_path), run())


@pytest.mark.parametrize("row", [21, 70], ids=["in a long loop", "in a short one"])
def test_a_nan_changes_nothing_though_later_steps_were_sent_off(accelerate, row):
    accelerate()
    model, clean = (linear(optimizer=optax.adam(0.1), steps_per_execution=20) for _ in range(2))
    x, steps = X.copy(), row // 4
    x[row, 2] = np.nan
    for one in (model, clean):
        one.fit(X, T, batch_size=4, verbose=0)
    with pytest.raises(adapters.NonFiniteError, match=f"x holds nan in row {row}") as info:
        model.fit(x, T, batch_size=4, shuffle=False, verbose=0)
    clean.fit(X, T, batch_size=4, shuffle=False, steps_per_epoch=steps, verbose=0)
    assert info.value.step == 21 + steps
    assert same_bits((weights(model), model.opt_state), (weights(clean), clean.opt_state))


def test_a_callback_in_the_module_runs_once_for_each_batch(accelerate):
    def module(x):
        jax.debug.callback(lambda rows: seen.append(len(rows)), x)
        return x

    accelerate()
    seen, model = [], adapters.Model(module)
    model.init(X)
    seen.clear()
    assert same_bits(model.predict(X, batch_size=8), X) and sum(seen) == len(X)


def test_a_stream_is_sent_ahead_by_its_thread(accelerate, monkeypatch):
    senders, put = [], jax.device_put

    def watched(tree, *args, **kwargs):
        if isinstance(tree, adapters.Batch):
            senders.append(threading.current_thread().name)
        return put(tree, *args, **kwargs)

    expected = linear().fit(batches(X, T), verbose=0).history
    accelerate()
    monkeypatch.setattr(jax, "device_put", watched)
    assert_close(linear().fit(batches(X, T), verbose=0).history, expected)
    assert set(senders) == {"adapters-prefetch"}


@pytest.mark.parametrize(("wide", "stays"), [(1, True), (4096, False)])
def test_data_stays_on_the_device_only_if_the_step_leaves_room(monkeypatch, wide, stays):
    def module(params, x):
        return jnp.tanh(x[..., None] * jnp.linspace(1, 2, wide)).mean(-1) @ params

    def fit():
        model = adapters.Model(module, "mse", None, optax.sgd(0.1), params=np.ones(4, "f4"))
        hook = adapters.callbacks.LambdaCallback(on_epoch_end=look)
        return model.fit(X[:77], T[:77], batch_size=11, callbacks=[hook], verbose=0).history

    def look(*_):
        resident.append(any(array.shape == (77, 4) for array in jax.live_arrays()))

    resident = []
    expected = fit()
    monkeypatch.setattr(engine, "free_bytes", lambda: 100_000)
    assert_close(fit(), expected)
    assert resident == [True, stays]


def test_steps_stay_fused_between_logs(programs):
    model = linear(steps_per_execution=1000)
    model.fit(X[:40], T[:40], batch_size=1, max_steps=40, log_every=20, verbose=0)
    assert 0 < len(programs["train"]) <= 3


IMAGE, KERNEL = jnp.ones((8, 3, 16, 16)), jnp.ones((3, 3, 3, 3))


def convolve(kernel):
    return jax.lax.conv(IMAGE, kernel, (1, 1), "SAME").sum()


def choose(f, x, platform="cpu", requested="auto"):
    return steps_per_call.choose(jax.make_jaxpr(jax.grad(f))(x), platform, requested)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_a_convolution_at_any_depth_stays_out_of_loops_on_a_cpu(wrap):
    assert not choose(wrap(convolve), KERNEL).fused
    assert choose(wrap(convolve), KERNEL, "gpu").fused
    assert choose(wrap(convolve), KERNEL, requested=8)[:2] == (True, 8)


def test_longer_steps_get_shorter_calls():
    def recurrent(length):
        return lambda w: jax.lax.scan(lambda h, _: (h @ w, None), w, length=length)[0].sum()

    short, long = (choose(recurrent(length), jnp.ones((64, 64))) for length in (10, 100))
    assert short.fused and long.fused and short.steps == pytest.approx(10 * long.steps, rel=0.2)


def test_a_convolution_with_channels_last_may_loop_until_it_is_differentiated():
    def forward(kernel):
        layout = ("NHWC", "HWIO", "NHWC")
        image = IMAGE.transpose(0, 2, 3, 1)
        return jax.lax.conv_general_dilated(image, kernel, (1, 1), "SAME", None, None, layout).sum()

    assert steps_per_call.choose(jax.make_jaxpr(forward)(KERNEL), "cpu", "auto").fused
    assert not steps_per_call.choose(jax.make_jaxpr(convolve)(KERNEL), "cpu", "auto").fused
    assert not choose(forward, KERNEL).fused


def out_of_memory():
    return jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate")


def weighted_run(*callbacks, **options):
    model, validation = classifier(function, 0.3), (X[:21], Y[:21])
    options |= {"class_weight": {0: 3}, "callbacks": list(callbacks), "validation_data": validation}
    return model.fit(X, Y, batch_size=4, epochs=2, verbose=0, **options).history, weights(model)


def test_data_that_does_not_fit_after_all_goes_by_blocks(accelerate, monkeypatch):
    def put(tree, *args, put=jax.device_put, **kwargs):
        if any(np.shape(leaf) == X.shape for leaf in jax.tree.leaves(tree)):
            refused.append(tree)
            raise out_of_memory()
        return put(tree, *args, **kwargs)

    expected, refused = weighted_run(), []
    accelerate()
    monkeypatch.setattr(jax, "device_put", put)
    assert_close(weighted_run(), expected)
    assert len(refused) == 1


@pytest.mark.parametrize("kind", ["train", "test"])
def test_a_step_that_lacks_memory_gets_that_of_the_data(accelerate, monkeypatch, kind):
    """Validation comes midway through the block that training is reading."""

    def call(shared, *arguments, call=compile_cache.CachedJit.__call__):
        is_full = any(array.shape == X.shape for array in set_up_since(before))
        if is_full and shared._own.__name__ == kind:  # noqa: SLF001
            failed.append(kind)
            raise out_of_memory()
        return call(shared, *arguments)

    def set_up_since(old):
        return [array for array in jax.live_arrays() if not any(array is one for one in old)]

    expected, failed, begun = weighted_run(validate_every=5), [], []
    before = jax.live_arrays()
    accelerate()
    monkeypatch.setattr(compile_cache.CachedJit, "__call__", call)
    assert_close(weighted_run(validate_every=5), expected)
    hook = adapters.callbacks.LambdaCallback(on_train_batch_begin=lambda n, logs: begun.append(n))
    assert_close(weighted_run(hook, validate_every=5), expected)
    assert (failed, begun) == ([kind] * 2, [*range(21)] * 2)


def loops(jaxprs):
    """For each call, the length of its loop over batches."""
    scans = ([e for e in jaxpr.eqns if e.primitive.name == "scan"] for jaxpr in jaxprs)
    return [found[0].params["length"] if found else 1 for found in scans]


def test_each_batch_shape_compiles_once(accelerate, programs):
    accelerate()
    linear().fit(X, T, batch_size=2, validation_data=(X[:41], T[:41]), epochs=2, verbose=0)
    assert loops(programs["train"]) == [14, 14, 14, 1] * 2  # 41 batches, and the short one.
    assert loops(programs["test"]) == [10, 10, 1] * 2


def test_under_a_batch_hook_each_step_is_computed_once(accelerate, programs):
    accelerate()
    hook = adapters.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)
    linear().fit(X, T, batch_size=8, callbacks=[hook], verbose=0)
    assert loops(programs["train"]) == [1] * 11


def test_leftover_steps_run_singly_once_idle_ones_have_cost_enough(
    accelerate, programs, monkeypatch
):
    expected = linear().fit(X[:80], T[:80], batch_size=5, log_every=2, verbose=0).history
    programs.clear()
    accelerate()
    monkeypatch.setattr(steps_per_call, "_estimate", lambda jaxpr, platform: 5e-4)
    monkeypatch.setattr(steps_per_call, "_COMPILING_SECONDS", 0.015)
    assert_close(
        linear().fit(X[:80], T[:80], batch_size=5, log_every=2, verbose=0).history, expected
    )
    assert loops(programs["train"]) == [16, 16] + [1] * 12


def test_six_narrow_layers_run_in_a_loop(accelerate):
    accelerate()
    layers = [part for _ in range(6) for part in (adapters.nn.Linear(64), jax.nn.relu)]
    model = adapters.Model(adapters.nn.Sequential(*layers), "crossentropy", "accuracy", "adam")
    assert "up to 16 steps per compiled call" in str(model.inspect(X, Y).plan)


def test_the_checks_of_precision_need_no_cpu_backend(monkeypatch):
    """Under JAX_PLATFORMS=cuda, a callback has nowhere to run."""
    for owner, name in [(jax.debug, "callback"), (jax, "pure_callback")]:
        monkeypatch.delattr(owner, name)
    with pytest.raises(ValueError, match="reaches a matmul unscaled"):
        linear(precision="bfloat16").fit(np.round(X + 2007), T, verbose=0)
