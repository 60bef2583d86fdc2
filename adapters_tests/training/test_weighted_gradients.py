"""The gradient aims at the weighted mean of all the data, and weights count exactly once."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters import Batch, losses, metrics
from adapters_tests.tools import (
    Crash,
    CrashAt,
    assert_close,
    batches,
    classifier,
    identity,
    linear,
    points,
    same_bits,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, Y = points(24)
T = X[:, 0] - X[:, 1]
W = np.random.default_rng(1).uniform(0.2, 9, 24).astype(np.float32)
SQUARES = (X.sum(1) - T) ** 2
IN_ORDER = {"shuffle": False, "verbose": 0}

RARE = (np.arange(800) % 50 == 25).astype(np.int32)
BALANCED = np.where(RARE, 25, 25 / 49).astype(np.float32)
NOTHING = np.zeros((800, 1), np.float32)


def constant(loss="binary_crossentropy", **options):
    def logit(params, x):
        return params + x[:, 0]

    return adapters.Model(logit, loss, None, optax.sgd(0.01), params=np.float32(-2), **options)


def by_hand(weights, size):
    """Two epochs of SGD, each batch divided by its count times the mean weight of all the rows."""
    w, mean = np.ones(4), weights[weights > 0].mean()
    for x, t, own in batches(X, T, weights, size=size) * 2:
        w = w - 0.1 * 2 * x.T @ (own * (x @ w - t)) / (max(np.count_nonzero(own), 1) * mean)
    return w


def own_weights(y_true, y_pred):
    return optax.sigmoid_binary_cross_entropy(y_pred, y_true), jnp.where(y_true, 49, 1)


def weighing(batch):
    return batch._replace(sample_weight=jnp.where(batch.y, 49.0, 1.0))


@pytest.mark.parametrize(
    ("options", "data"),
    [
        ({}, {"x": NOTHING, "y": RARE, "batch_size": 8, "class_weight": "balanced"}),
        ({}, {"x": lambda: iter(batches(NOTHING, RARE, 1e4 * BALANCED, size=8))}),
        ({"loss": own_weights}, {"x": NOTHING, "y": RARE, "batch_size": 8}),
        ({"preprocess": weighing}, {"x": NOTHING, "y": RARE, "batch_size": 8}),
    ],
    ids=["arrays", "stream", "loss", "preprocess"],
)
def test_balanced_classes_count_alike_though_most_batches_lack_one(options, data):
    model = constant(**options)
    model.fit(**data, epochs=20, verbose=0)
    assert jax.nn.sigmoid(model.params) == pytest.approx(0.5, abs=0.03)


def test_a_loop_over_train_on_batch_aims_at_the_weighted_mean():
    model = constant("mse")
    model.optimizer = optax.sgd(0.03)
    for label, weight in [(0.0, 100.0), (1.0, 300.0)] * 50:
        model.train_on_batch(NOTHING[:1], np.float32([label]), np.float32([weight]))
    assert model.params == pytest.approx(0.75, abs=0.03)


@pytest.mark.parametrize("weights", [W, 1e-12 * W, W * (W > 3), np.float32(W > 3)])
@pytest.mark.parametrize("size", [1, 10])
def test_fit_equals_a_hand_written_loop(weights, size):
    model, listed = linear(), linear()
    model.fit(X, T, sample_weight=weights, batch_size=size, epochs=2, **IN_ORDER)
    listed.fit(batches(X, T, weights, size=size), epochs=2, verbose=0)
    assert_close([model.params, listed.params], [by_hand(weights, size)] * 2, atol=1e-4)


def test_each_family_learns_from_the_weights_of_single_batches(family):
    """Tripling one batch's weights must differ from tripling all, which changes nothing."""
    results = []
    for weights in (np.ones(24), np.full(24, 3), np.where(np.arange(24) < 12, 3, 1)):
        model = classifier(family, optimizer=optax.sgd(0.1))
        model.fit(X, Y, sample_weight=np.float32(weights), batch_size=12, **IN_ORDER)
        results.append(np.concatenate([np.ravel(a) for a in jax.tree.leaves(model.params)]))
    assert_close(results[0], results[1])
    assert np.abs(results[0] - results[2]).max() > 1e-3


def test_other_weights_in_a_second_fit_bring_their_own_mean():
    model = linear()
    model.fit(X, T, sample_weight=1000 * W, batch_size=10, **IN_ORDER)
    model.fit(X, T, sample_weight=W, batch_size=10, **IN_ORDER)
    assert_close(model.params["w"], by_hand(W, 10), atol=1e-4)


def test_ignored_labels_have_no_say_in_the_mean_weight():
    def fitted(x, y):
        loss, params = losses.Crossentropy(ignore_label=-100), np.zeros((4, 3), np.float32)
        model = adapters.Model(
            lambda params, x: x @ params, loss, None, optax.sgd(0.5), params=params
        )
        model.fit(x, y, class_weight={0: 5, 1: 20, 2: 9}, verbose=0)
        return model.params

    assert_close(fitted(X, np.where(W > 3, Y, -100)), fitted(X[W > 3], Y[W > 3]))


def test_accumulating_a_stream_equals_large_batches():
    small, large = linear(accumulate_steps=2), linear()
    small.fit(iter(batches(X, T, W, size=4)), verbose=0)
    large.fit(iter(batches(X, T, W, size=8)), verbose=0)
    assert_close(small.params, large.params)


def test_accumulating_keeps_the_weights_of_two_outputs_apart():
    def fitted(size, **options):
        def heads(params, x):
            return {"a": x @ params, "b": 2 * x @ params}

        model = adapters.Model(heads, "mse", None, optax.sgd(0.01), params=X[0], **options)
        weights = {"a": W, "b": np.float32(W > 5)}
        model.fit(X, {"a": T, "b": -T}, sample_weight=weights, batch_size=size, **IN_ORDER)
        return model.params

    assert_close(fitted(8, accumulate_steps=3), fitted(24))


def test_weights_that_the_model_gives_keep_their_gradient():
    def attended(y_true, y_pred):
        return {"loss": ((y_true - y_pred) ** 2, jax.nn.sigmoid(y_pred))}

    def mean(w):
        return jnp.average((X @ w - T) ** 2, weights=jax.nn.sigmoid(X @ w))

    model = linear(attended)
    model.train_on_batch(X, T)
    assert_close(model.params["w"], 1 - 0.1 * jax.grad(mean)(jnp.ones(4)))


@pytest.mark.bits
def test_a_weighted_stream_resumes_to_the_same_bits(tmp_path):
    def run(*hooks, **options):
        model, data = linear(), lambda: iter(batches(X, T, W, size=4))
        model.fit(data, epochs=3, callbacks=list(hooks), verbose=0, **options)
        return model.params

    with pytest.raises(Crash):
        run(CrashAt(1, 2), checkpoint_dir=tmp_path)
    never = CrashAt(9, 0)  # JAX 0.7 rounds a step under a batch hook differently.
    assert same_bits(run(never, checkpoint_dir=tmp_path), run(never))


def test_the_members_of_an_ensemble_are_weighted_as_if_alone():
    many = adapters.Ensemble(lambda seed: linear(seed=seed), seed=range(2))
    many.fit(X, T, sample_weight=W, batch_size=10, epochs=2, **IN_ORDER)
    assert_close([member.params for member in many], [by_hand(W, 10)] * 2, atol=1e-4)


def multiplied(y_true, y_pred, sample_weight):
    return sample_weight * (y_true - y_pred) ** 2


def averaged(y_true, y_pred, sample_weight):
    return jnp.average((y_true - y_pred) ** 2, weights=sample_weight)


def rescaled(y_true, y_pred, sample_weight):
    return sample_weight / sample_weight.mean() * (y_true - y_pred) ** 2


def paired(y_true, y_pred, sample_weight):
    return multiplied(y_true, y_pred, sample_weight), sample_weight > 0


def from_batch(model, batch):
    return batch[2] * (model(batch[0]) - batch[1]) ** 2


def averaged_from_batch(model, batch):
    return averaged(batch[1], model(batch[0]), batch[2])


def blind_to_them(model, batch):
    return (model(batch[0]) - batch[1]) ** 2


@pytest.mark.parametrize(
    "loss", [multiplied, averaged, rescaled, paired, from_batch, averaged_from_batch, blind_to_them]
)
def test_weights_count_once_however_a_loss_takes_them(loss):
    model = linear(loss, None if loss is paired else [metrics.Mean(loss, name="metric")])
    logs = model.evaluate(X, T, sample_weight=W, batch_size=10, verbose=0)
    assert logs == pytest.approx(dict.fromkeys(logs, np.average(SQUARES, weights=W)), rel=1e-5)
    model.fit(X, T, sample_weight=W, batch_size=10, epochs=2, **IN_ORDER)
    assert_close(model.params["w"], by_hand(W, 10), atol=1e-4)


def test_a_mean_of_weighted_values_is_taken_as_it_is_written():
    model = linear(lambda y_true, y_pred, sample_weight: multiplied(**locals()).mean())
    logs = model.evaluate(X, T, sample_weight=W, batch_size=10, verbose=0)
    assert logs["loss"] == pytest.approx(np.mean(W * SQUARES), rel=1e-5)


def one_term_forgets(y_true, y_pred, sample_weight):
    return {"a": averaged(y_true, y_pred, sample_weight), "b": abs(y_true - y_pred).mean()}


@pytest.mark.parametrize(
    "loss",
    [
        lambda model, batch: blind_to_them(model, batch).mean(),
        lambda y_true, y_pred: {"loss": (((y_true - y_pred) ** 2).mean(), len(y_true))},
        one_term_forgets,
    ],
)
def test_a_term_that_drops_the_weights_is_refused_unless_allowed(loss):
    model = linear(loss)
    with pytest.raises(ValueError, match=r"cannot be applied.*allow='unweighted'"):
        model.fit(X, T, sample_weight=W, verbose=0)
    assert model.step == 0
    model.allow = ["unweighted"]
    model.fit(X, T, sample_weight=W, verbose=0)
    assert model.step == 1


def test_a_penalty_beside_a_weighted_term_needs_no_weights():
    def terms(params, y_true, y_pred):
        return {"fit": (y_true - y_pred) ** 2, "size": (params["w"] ** 2).sum()}

    logs = linear(terms).evaluate(X, T, sample_weight=W, verbose=0)
    assert logs["loss"] == pytest.approx(np.average(SQUARES, weights=W) + 4)


def test_a_step_of_ones_own_that_ignores_the_weights_is_refused():
    class Blind(adapters.Trainer):
        def train_step(self, state, batch):
            return super().train_step(state, Batch(batch.x, batch.y))

    with pytest.raises(ValueError, match="does not depend on the weights"):
        linear(trainer=Blind).fit(X, T, sample_weight=W, verbose=0)


def test_data_in_which_nothing_counts_has_no_perfect_loss():
    model = identity([losses.Crossentropy(ignore_label=-1), lambda y_pred: 0 * y_pred.sum()])
    with pytest.raises(ValueError, match="has the label -1, which is ignored"):
        model.evaluate(X, np.full(24, -1), verbose=0)
    assert np.isnan(model.evaluate(iter([(X, np.full(24, -1))]), verbose=0)["loss"])
    with pytest.raises(ValueError, match="has a weight of 0"):
        linear().fit(X, Y, class_weight={0: 0, 1: 0, 2: 0}, verbose=0)
    assert np.isnan(list(linear("mse", ["mae"]).test_on_batch(X, T, 0 * W).values())).all()


def test_an_unknown_refusal_cannot_be_allowed():
    with pytest.raises(ValueError, match="Did you mean 'unweighted'"):
        linear(allow="unweigted")


def test_a_loop_of_ones_own_over_a_trainer_aims_at_the_weighted_mean():
    module = adapters.adapt(constant().to_module())
    trainer = adapters.Trainer(module, "mse", optimizer=optax.sgd(0.03))
    labels, weights = np.float32([[0], [1]] * 50), np.float32([[100], [300]] * 50)
    state = trainer.init(jax.random.key(0), (NOTHING[:1], labels[0], weights[0]))
    state, _ = jax.lax.scan(trainer.train_step, state, (NOTHING[:100, None], labels, weights))
    assert state.params == pytest.approx(0.75, abs=0.03)


def test_a_subclass_with_its_own_init_and_state_trains_and_loads_with_weights(tmp_path):
    class Own(adapters.Trainer):
        def init(self, rng, batch):
            return super().init(rng, batch)

        def train_step(self, state, batch):
            new, logs = super().train_step(state, batch)
            return adapters.TrainState(new.params, None, new.opt_state, new.step, new.rng), logs

    model, loaded = linear(trainer=Own), linear(trainer=Own)
    model.fit(X, T, sample_weight=W, batch_size=10, epochs=2, **IN_ORDER)
    model.save(tmp_path / "model")
    loaded.load(tmp_path / "model")
    assert_close(loaded.params["w"], by_hand(W, 10), atol=1e-4)
