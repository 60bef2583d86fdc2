"""Each optimizer and wrapper of Optax, against the loop that its documentation prescribes."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import adapters
from adapters.callbacks import EarlyStopping
from adapters_tests.tools import ROOT, assert_close, linear, points, same_bits, weights

X, _ = points(8)
Y = X[:, :2] * 2 + 1
START = {"w": np.linspace(-1, 1, 8, dtype="f4").reshape(4, 2), "b": np.float32([0.5, -0.3])}
FROZEN = np.float32([0.1, 0.2])
STEPS = 3
FIT = {"epochs": STEPS, "shuffle": False, "verbose": 0}
SGD, ADAM = optax.sgd(0.1), optax.adam(0.1)


def forward(params, x):
    return x @ params["w"] + params["b"] + params.get("frozen", FROZEN)


def loss(params):
    return ((forward(params, X) - Y) ** 2).mean()


def model_with(optimizer, **options):
    params = START | {"frozen": FROZEN}
    return adapters.Model(
        forward, "mse", None, optimizer, params=params, freeze="frozen", **options
    )


def sam(**options):
    return contrib.sam(ADAM, optax.chain(contrib.normalize(), optax.sgd(0.2)), **options)


def with_rate(module):
    """All that take a learning rate, and need no other argument."""
    for name, make in inspect.getmembers(
        module, lambda f: inspect.isfunction(getattr(f, "func", f))
    ):
        parameters = inspect.signature(make).parameters
        needed = {n for n, p in parameters.items() if p.default is p.empty}
        if "learning_rate" in parameters and needed <= {"learning_rate"} and "noisy" not in name:
            yield name, lambda make=make: make(learning_rate=0.05)


OPTIMIZERS = dict([*with_rate(optax), *with_rate(contrib)]) | {
    "lbfgs": optax.lbfgs,
    "noisy_sgd": lambda: optax.noisy_sgd(0.1, key=0),
    "polyak_sgd": optax.polyak_sgd,
    "backtracking": lambda: optax.chain(SGD, optax.scale_by_backtracking_linesearch(5)),
    "plateau": lambda: optax.chain(SGD, contrib.reduce_on_plateau(patience=1, rtol=0.9)),
    "mechanize": lambda: contrib.mechanize(ADAM),
    "sam": sam,
    "sam_opaque": lambda: sam(opaque_mode=True),
    "sam_clipped": lambda: optax.chain(optax.clip(1), sam(opaque_mode=True)),
    "schedule_free": lambda: contrib.schedule_free(SGD, 0.1),
    "lookahead": lambda: optax.lookahead(ADAM, 2, 0.5),
    "lookahead_clipped": lambda: optax.chain(optax.clip(1), optax.lookahead(ADAM, 2, 0.5)),
    "multi_steps": lambda: optax.MultiSteps(ADAM, 2),
    "apply_every": lambda: optax.chain(optax.apply_every(2), SGD),
    "apply_if_finite": lambda: optax.apply_if_finite(ADAM, 2),
    "flatten": lambda: optax.flatten(ADAM),
    "masked": lambda: optax.masked(ADAM, lambda tree: jax.tree.map(lambda a: a.ndim > 1, tree)),
    "partition": lambda: optax.partition(
        {1: SGD, 2: ADAM}, lambda tree: jax.tree.map(jnp.ndim, tree)
    ),
    "selective": lambda: optax.selective_transform(
        ADAM, freeze_mask=lambda tree: jax.tree.map(lambda a: a.ndim > 1, tree)
    ),
    "conditionally_mask": lambda: optax.conditionally_mask(ADAM, lambda step: step % 2 == 0),
    "conditionally": lambda: optax.conditionally_transform(ADAM, lambda step: step > 0),
    "injected": lambda: optax.inject_hyperparams(optax.adamw)(optax.linear_schedule(0.1, 0, 5)),
    "named_chain": lambda: optax.named_chain(("clip", optax.adaptive_grad_clip(1)), ("sgd", SGD)),
    "ema": lambda: optax.chain(SGD, optax.ema(0.5), optax.keep_params_nonnegative()),
    "snapshot": lambda: optax.chain(
        optax.snapshot("norm", optax.tree.norm), optax.zero_nans(), SGD
    ),
    "split_complex": lambda: contrib.split_real_and_imaginary(ADAM),
}
ALWAYS = ("galore", "lookahead_clipped", "sam", "sam_clipped", "schedule_free_adamw", "sophia")


def by_hand(name, optimizer):
    """The weights to train on with, and those to predict with."""
    paired = name.startswith("lookahead")

    @jax.jit
    def step(params, state):
        value, grad = jax.value_and_grad(loss)(params.fast if paired else params)
        extra = {}
        if name.startswith("sam"):
            extra = {"grad_fn": lambda p, _: jax.grad(loss)(p)}
        elif name == "sophia":
            extra = {"obj_fn": loss}
        elif name in ("lbfgs", "backtracking"):
            extra = {"value": value, "grad": grad, "value_fn": loss}
        elif name in ("polyak_sgd", "plateau", "momo", "momo_adam"):
            extra = {"value": value}
        change, state = optimizer.update(grad, state, params, **extra)
        return optax.apply_updates(params, change), state

    params = jax.tree.map(jnp.asarray, START)
    params = optax.LookaheadParams.init_synced(params) if paired else params
    state, path = optimizer.init(params), []
    for _ in range(STEPS):
        params, state = step(params, state)
        path.append(params)
    if name.startswith("schedule_free"):
        return params, contrib.schedule_free_eval_params(state, params)
    return params if paired else (params, path[-2] if name == "sam" else params)


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        metafunc.parametrize("name", OPTIMIZERS if metafunc.config.getoption("--full") else ALWAYS)


def test_an_optimizer_equals_its_own_loop(name):
    model = model_with(OPTIMIZERS[name]())
    model.fit(X, Y, **FIT)
    trained, predicting = by_hand(name, OPTIMIZERS[name]())
    assert_close(model.params, trained | {"frozen": FROZEN}, 1e-4)
    assert_close(model.predict(X), forward(predicting, X), 1e-3)


@pytest.mark.parametrize(
    ("optimizer", "options", "named"),
    [
        (contrib.dpsgd(0.1, 1.0, 0.0, 0), {}, "dpsgd"),
        (optax.MultiSteps(optax.lookahead(SGD, 2, 0.5), 2), {}, "lookahead must come last"),
        (optax.lookahead(SGD, 2, 0.5), {"ema": 0.9}, "lookahead's slow weights"),
        (optax.flatten(contrib.schedule_free_sgd()), {}, "schedule_free is evaluated"),
        (sam(opaque_mode=True), {"accumulate_steps": 2}, "accumulate_steps=1"),
    ],
)
def test_what_cannot_be_right_is_refused_by_name(optimizer, options, named):
    model = model_with(optimizer, **options)
    with pytest.raises(ValueError, match=named):
        model.fit(X, Y, **FIT)
    assert model.step == 0


def test_a_schedule_free_model_is_saved_and_restored_at_its_average(tmp_path):
    model, served = (
        model_with(contrib.schedule_free_adamw(0.5)),
        adapters.Model(forward, params=START | {"frozen": FROZEN}),
    )
    stop = EarlyStopping(patience=20, restore_best_weights=True)
    history = model.fit(X, Y, epochs=9, validation_data=(X, Y / 2), callbacks=[stop], verbose=0)
    model.save(tmp_path / "model")
    served.load(tmp_path / "model")
    best = min(history.history["val_loss"])
    assert best < history.history["val_loss"][-1]
    assert ((served.predict(X) - Y / 2) ** 2).mean() == pytest.approx(best, rel=1e-5)


def test_an_optimizer_starts_from_the_weights_that_were_assigned():
    given, assigned = (model_with(contrib.schedule_free_sgd(0.1)) for _ in range(2))
    assigned.params = jax.tree.map(lambda a: a + 5, given.params)
    assigned.init(X)
    assigned.params = given.params
    for model in (given, assigned):
        model.fit(X, Y, **FIT)
    assert same_bits(weights(given), weights(assigned))


def test_complex_weights_go_downhill():
    model = adapters.Model(
        lambda params, x: (x * params).imag, "mse", None, SGD, params=np.complex64(0)
    )
    model.train_on_batch(np.ones((1, 1)), np.ones((1, 1)))  # The loss is (imag - 1) ** 2.
    assert complex(model.params) == pytest.approx(0.2j)


@pytest.mark.bits
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_weights_of_16_bits_take_small_updates_as_float32_does(dtype, tmp_path):
    def run(dtype, epochs, **saving):
        optimizer = optax.inject_hyperparams(optax.adam)(1e-4)
        model = adapters.Model(
            lambda params, x: x * params, "mae", None, optimizer, params=dtype(1)
        )
        model.fit(
            np.ones((250, 1)), np.zeros((250, 1)), batch_size=1, epochs=epochs, verbose=0, **saving
        )
        return model

    run(dtype, 1, checkpoint_dir=tmp_path)
    resumed = run(dtype, 4, checkpoint_dir=tmp_path)
    assert same_bits(resumed.params, dtype(1 - 1000 * 1e-4))


@pytest.mark.parametrize("kind", ["schedule-free", "bfloat16"])
def test_the_first_releases_optimizer_state_trains_on(kind):
    """Each file holds two steps of `linear` on all of X, towards its first column."""
    optimizer = contrib.schedule_free_adamw(0.1) if kind == "schedule-free" else ADAM
    dtype = jnp.bfloat16 if kind == "bfloat16" else jnp.float32

    def make():
        start = {"w": jnp.ones(4, dtype)}
        return adapters.Model(
            lambda params, x: x @ params["w"], "mse", None, optimizer, params=start
        )

    loaded, unbroken, tolerance = make(), make(), 0.01 if kind == "bfloat16" else 1e-6
    loaded.load(ROOT / "adapters_tests" / "fixtures" / f"v1-{kind}.safetensors")
    unbroken.fit(X, X[:, 0], epochs=2, verbose=0)
    for _ in range(2):
        assert_close(loaded.predict(X), unbroken.predict(X), 4 * tolerance)
        for model in (loaded, unbroken):
            model.train_on_batch(X, X[:, 0])
    assert loaded.step == 4


def test_a_nan_gradient_now_and_then_does_not_sink_the_loss_scale():
    x = np.random.default_rng(0).normal(size=(80, 64, 4)).astype("f4")
    x[7] = 0

    def distance(y_true, y_pred):  # Its gradient is NaN at 0.
        return jnp.sqrt((y_true - y_pred) ** 2)

    def last_loss(**options):
        model = linear(distance, optimizer=optax.adam(0.002), **options)
        history = model.fit(x, x @ np.float32([1, -2, 3, 0.5]), epochs=80, batch_size=8, verbose=0)
        return history.history["loss"][-1]

    assert last_loss(precision="float16") == pytest.approx(last_loss(on_nonfinite="skip"), rel=0.02)
