"""Each member ends where the same model ends alone."""

import copy
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters_tests.ensembles.sweeps import alone, assert_same_runs, line, regressor
from adapters_tests.tools import assert_close, batches, classifier, points, same_bits, weights

RATES = {"rate": [0.01, 0.1], "seed": [0, 1]}


def both(build, values, *data, atol=1e-5, **options):
    many, models = adapters.Ensemble(build, **values), alone(build, **values)
    for model in (many, *models):
        model.fit(*data, verbose=0, **{"epochs": 2, "batch_size": 8} | options)
    assert_same_runs(many, models, atol)
    return many, models


@pytest.mark.costly
def test_members_with_dropout_batchnorm_and_shuffling(family):
    def build(seed, rate):
        return classifier(family, 0.25, optax.sgd(rate, momentum=0.9), seed=seed)

    many, _ = both(build, RATES, *points(32), validation_split=0.25)
    assert not same_bits(many[0].params, many[1].params)


@pytest.mark.costly
def test_evaluate_and_predict_put_members_first(family):
    def build(seed, dropout):
        return classifier(family, dropout, seed=seed)

    # Most frameworks leave the layer out at a rate of 0, so these make two kinds of program.
    values = {"seed": [3, 4, 5], "dropout": [0.5, 0.0, 0.1]}
    x, y = points(12)
    many, models = both(build, values, x, y, batch_size=12, atol=1e-4)
    scores = many.evaluate(x, y, verbose=0)
    assert_close(
        scores["loss"], np.array([m.evaluate(x, y, verbose=0)["loss"] for m in models]), 1e-4
    )
    assert_close(many.predict(x), np.stack([model.predict(x) for model in models]), 1e-4)


def test_settings_may_differ_at_any_depth_of_the_program():
    def build(decay, steep, flip):
        @jax.custom_vjp
        def flipped(w):
            return w

        flipped.defvjp(lambda w: (w, None), lambda _, grad: (flip * grad,))

        def f(params, x):
            def one(h, _):
                return jax.checkpoint(lambda h: jax.nn.leaky_relu(h, steep))(h), None

            return jax.lax.scan(one, x @ flipped(params["w"]), length=2)[0]

        def optimizer(rate):
            return optax.adamw(optax.linear_schedule(rate, 0.0, int(20 * decay)), b1=decay)

        loss = adapters.losses.Huber(delta=steep)
        return regressor(0.1, 1, optimizer, f=f, loss=loss, ema=decay)

    both(build, {"decay": [0.5, 0.9], "steep": [0.2, 0.7], "flip": [1.0, -0.5]}, *line())


@pytest.mark.costly
@pytest.mark.parametrize(
    "options",
    [
        {"accumulate_steps": 3},
        {"precision": "float16", "remat": True},
        {"on_nonfinite": "skip", "metrics": ["mae", "grad_norm"]},
        {"preprocess": lambda batch, rng: batch._replace(x=batch.x * jax.random.uniform(rng))},
        {"optimizer": optax.inject_hyperparams(optax.adam)},
        {"optimizer": lambda rate: optax.lbfgs(rate)},
        {"steps_per_execution": 1},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_options_of_a_model(options):
    both(functools.partial(regressor, **options), RATES, *line(28), atol=2e-3)


@pytest.mark.costly
@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": False, "sample_weight": np.arange(28.0)},
        {"steps_per_epoch": 3, "epochs": 3, "drop_remainder": True},
        {"max_steps": 9, "log_every": 2, "validate_every": 4, "validation_data": line(8)},
        {"validation_data": {"a": line(8), "b": line(4)}, "validation_freq": 2},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_options_of_fit(options):
    both(regressor, RATES, *line(28), **options)


def test_a_stream_is_read_once_for_all():
    stream, reads = batches(*line(), size=8), []

    def read():
        reads.append(1)
        return iter(stream)

    many, models = adapters.Ensemble(regressor, **RATES), alone(regressor, **RATES)
    many.fit(read, max_steps=6, log_every=4, verbose=0)
    assert len(reads) == 2
    for model in models:
        model.fit(stream, max_steps=6, log_every=4, verbose=0)
    assert_same_runs(many, models)


@pytest.mark.costly
def test_a_memory_map_and_no_data_at_all(tmp_path):
    x, y = line(28)
    np.save(tmp_path / "x.npy", x)
    both(regressor, RATES, np.load(tmp_path / "x.npy", mmap_mode="r"), y)

    def loss(module, rng):
        return jnp.square(module(jax.random.normal(rng, (8, 4))) - 1).mean()

    both(functools.partial(regressor, loss=loss), RATES, None, max_steps=5, batch_size=None)


@pytest.mark.costly
def test_members_with_convolutions_or_python_run_in_a_loop():
    seen = []

    def convolved(params, x):
        return jax.vmap(lambda row: jnp.convolve(row, params["w"], "valid"))(x)[:, 0]

    def watched(params, x):
        plain = jax.pure_callback(lambda x: seen.append(x.shape) or x, x, x)
        return plain @ params["w"]

    for f in (convolved, watched):
        both(functools.partial(regressor, f=f), RATES, *line())
    assert set(seen) <= {(1, 4), (8, 4)}


@pytest.mark.costly
def test_a_subclass_keeps_its_step_and_a_metric_its_own_numbers():
    class Twice(adapters.Trainer):
        def train_step(self, state, batch):
            state, logs = super().train_step(state, batch)
            return state.replace(params=jax.tree.map(lambda w: 0.9 * w, state.params)), logs

    class Scaled(adapters.metrics.Metric):
        def __init__(self, factor):
            super().__init__()
            self.factor = factor

        def sums(self, y_true):
            return y_true.sum()

        def result(self, sums):
            return self.factor * sums

    def build(rate, seed):
        return regressor(rate, seed, trainer=Twice, metrics=[Scaled(rate)])

    both(build, RATES, *line())


def test_members_are_ordinary_models_whose_changes_count(tmp_path):
    x, y = line()
    many, models = both(regressor, RATES, x, y)
    held = many[0].params
    before = np.array(held["w"])
    for first, second in (many, models):
        first.params = {"w": np.float32([4, 3, 2, 1])}
        second.fit(x, y, batch_size=8, verbose=0)  # It is now ahead, and shuffles by its own step.
    for model in (many, *models):
        model.fit(x, y, batch_size=8, verbose=0)
    assert_same_runs(many, models)
    assert same_bits(held["w"], before)

    many[1].save(tmp_path / "member.safetensors")
    (loaded := regressor(0.1)).load(tmp_path / "member.safetensors")
    assert same_bits(weights(loaded), weights(many[1]))
    assert same_bits(weights(copy.deepcopy(many)[1]), weights(many[1]))

    for first in (many[0], models[0]):
        first.compile(optimizer=optax.sgd(0.05))
    for model in (many, *models):
        model.fit(x, y, batch_size=8, max_steps=20, verbose=0)
    assert_close([*map(weights, many)], [*map(weights, models)])


def test_equal_frozen_weights_are_held_once():
    base = jnp.eye(4)[::-1]

    def build(rate):
        params = {"base": base, "own": base * rate, "w": jnp.zeros(4)}
        f = lambda params, x: x @ params["base"] @ params["own"] @ params["w"]  # noqa: E731
        return regressor(rate, f=f, params=params, freeze=["base", "own"], ema=0.5)

    many, _ = both(build, {"rate": [0.2, 0.4]}, *line())
    assert many[0].params["base"] is many[1].params["base"]


def test_an_output_without_rows_has_an_entry_for_each_batch():
    def build(factor):
        return adapters.Model(lambda x: {"rows": factor * x, "sum": factor * x.sum()})

    x = np.arange(6, dtype=np.float32)
    # As many members as rows in a batch: neither axis may pass for the other.
    preds = adapters.Ensemble(build, factor=[1.0, 10.0]).predict(x, batch_size=2)
    assert preds["rows"].tolist() == [list(x), list(10 * x)]
    assert preds["sum"].tolist() == [[1, 5, 9], [10, 50, 90]]


@pytest.mark.costly
def test_predict_takes_a_seed_and_a_method():
    class Noisy(adapters.Module):
        def __init__(self):
            super().__init__()
            self.dense = adapters.nn.Linear(2)

        def call(self, x, rng):
            return self.encode(x) + jax.random.normal(rng, (len(x), 2))

        def encode(self, x):
            return self.dense(x)

    x, _ = line(4)
    many = adapters.Ensemble(lambda seed: adapters.Model(Noisy(), seed=seed), seed=range(2))
    for options in ({"seed": 3}, {"method": "encode"}, {}):
        assert_close(many.predict(x, **options), np.stack([m.predict(x, **options) for m in many]))


@pytest.mark.costly
def test_keys_that_vmap_would_not_keep_apart():
    def noisy(params, x, rng):
        return (x + jax.random.normal(rng, x.shape)) @ params["w"]

    with jax.default_prng_impl("rbg"):
        both(functools.partial(regressor, f=noisy), RATES, *line())
