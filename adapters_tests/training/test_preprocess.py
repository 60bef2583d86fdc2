"""`preprocess=`: what it is given, and that everything sees its result."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters import Batch, nn
from adapters_tests.tools import assert_close, batches, classifier, linear, points, same_bits
from adapters_tests.zoo import function

X, Y = points(32)
T = X[:, 0] * 2
IDS = np.random.default_rng(0).integers(0, 5, (16, 6))


def widened(batch):
    return batch._replace(x=jnp.concatenate([batch.x, -batch.x], 1))


def shifted(batch):
    return Batch(batch.x[:, :-1], batch.x[:, 1:])


def table(**options):
    lookup = lambda params, ids: params[ids]  # noqa: E731
    return adapters.Model(
        lookup, "crossentropy", None, optax.sgd(1), params=2 * np.eye(5), **options
    )


def test_everything_sees_its_result(tmp_path):
    options = {"accumulate_steps": 2, "optimizer": optax.sgd(0.1)}
    model = classifier(function, preprocess=widened, **options)
    expected, raw = classifier(function, **options), X[:, :2]
    wide = np.concatenate([raw, -raw], 1)
    assert model.summary(raw) == expected.summary(wide)
    assert (32, 4) in [array.shape for array in model.inspect(raw, Y).arrays]
    logs = model.fit(raw, Y, batch_size=8, validation_split=0.25, verbose=0).history
    assert_close(
        logs, expected.fit(wide, Y, batch_size=8, validation_split=0.25, verbose=0).history
    )
    model.export(tmp_path / "exported")
    model.save(tmp_path / "saved")
    loaded = classifier(function, preprocess=widened)
    loaded.load_weights(tmp_path / "saved")
    exported = jax.export.deserialize((tmp_path / "exported").read_bytes()).call
    for predict in (model.predict, loaded.predict, exported):
        assert_close(predict(raw), expected.predict(wide))


def test_it_gets_the_mode_the_step_and_a_key_that_resuming_repeats(tmp_path):
    def noted(batch, rng, training, step):
        return Batch(batch.x * 0 + jnp.array([training, step, jax.random.uniform(rng), 0]))

    def run(**fit):
        columns = {name: lambda x, i=i: x[:, i] for i, name in enumerate(("mode", "at", "draw"))}
        model = linear(lambda y_pred: 0 * y_pred, columns, preprocess=noted)
        return model.fit(X, validate_every=1, validation_data=X, verbose=0, **fit).steps

    steps = run(max_steps=3)
    assert (steps["mode"], steps["val_mode"], steps["at"]) == ([1] * 3, [0] * 3, [0, 1, 2])
    assert len(set(steps["draw"])) == 3
    run(max_steps=1, checkpoint_dir=tmp_path)
    assert run(max_steps=3, checkpoint_dir=tmp_path) == steps


def test_it_may_make_the_labels_and_a_subclass_sees_them():
    class Same(adapters.Trainer):
        def train_step(self, state, batch):
            assert batch.y.shape == (16, 5)
            return super().train_step(state, batch)

    model, expected = table(preprocess=shifted, trainer=Same), table()
    model.fit(IDS, verbose=0)
    expected.fit(IDS[:, :-1], IDS[:, 1:], verbose=0)
    assert_close(model.params, expected.params)


def test_it_may_make_all_the_data():
    def drawn(rng):
        return Batch(x := jax.random.normal(rng, (16, 1)), 3 * x)

    model = adapters.Model(nn.Linear(1), "mse", optimizer=optax.sgd(0.3), preprocess=drawn)
    assert model.fit(None, max_steps=40, log_every=20, verbose=0).steps["loss"][1] < 1e-6


@pytest.mark.parametrize("stream", [False, True])
def test_the_label_checks_see_its_result(stream):
    def fit(y, preprocess):
        data = [batches(IDS, y, size=4)] if stream else [IDS, y]
        table(preprocess=preprocess).fit(*data, batch_size=4, verbose=0)

    fit(IDS + 100, lambda batch: batch._replace(y=batch.y - 100))
    late = np.where(np.arange(16)[:, None] == 15, 4, 0 * IDS)
    with pytest.raises(ValueError, match=r"\b5\b"):
        fit(late, lambda batch: batch._replace(y=batch.y + 1))


@pytest.mark.filterwarnings("error")
def test_hiding_inputs_at_random_is_not_taken_for_dropout():
    hide = lambda batch, rng: batch._replace(x=batch.x * jax.random.bernoulli(rng, 0.5, (4,)))  # noqa: E731
    assert linear(preprocess=hide).evaluate(X, T, verbose=0)["loss"] > 0


def test_the_weights_stay_with_labels_that_are_passed_on():
    model = linear(preprocess=lambda batch: Batch(batch.x / 2, batch.y))
    expected = np.average((X.sum(1) / 2 - T) ** 2, weights=T**2)
    assert model.evaluate(X, T, sample_weight=T**2)["loss"] == pytest.approx(expected)


def test_dropping_the_weights_of_rows_that_may_have_moved_is_refused():
    model = linear(preprocess=lambda batch: Batch(batch.x[::-1], batch.y[::-1]))
    with pytest.raises(ValueError, match=r"without the sample_weight.*allow='unweighted'"):
        model.evaluate(X, T, sample_weight=T**2)
    model.allow = "unweighted"
    logs = model.evaluate(X, T, sample_weight=T**2)
    assert logs["loss"] == pytest.approx(np.mean((X.sum(1) - T) ** 2))


@pytest.mark.parametrize(
    ("preprocess", "message"),
    [
        (lambda batch: (batch.x, batch.y), "returned tuple, but must return a Batch"),
        (lambda batch: None, "returned NoneType"),
        (lambda batch: Batch(None, batch.y), "x holds no array"),
        (lambda batch: Batch({"x": "text"}), "a str as x/x"),
        (lambda image: image, "asks for 'image'.*On offer: 'batch'"),
        (lambda batch: batch._replace(y=batch.y[:3]), "different lengths"),
    ],
)
def test_a_wrong_result_is_named_and_changes_nothing(preprocess, message):
    model = linear(preprocess=preprocess)
    with pytest.raises((TypeError, ValueError), match=message):
        model.fit(X, T)
    assert same_bits(model.params, linear().params)
