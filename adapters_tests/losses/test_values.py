"""Each loss against scikit-learn or arithmetic."""

import functools

import jax
import numpy as np
import optax
import pytest
from scipy import special
from sklearn import metrics as sk

import adapters
from adapters import losses
from adapters_tests.losses import data as d

P, Q = np.float64(d.PROBABILITIES), d.sigmoid(d.TAG_LOGITS)
OWN, TAG_OWN = P[np.arange(d.ROWS), d.IDS], np.where(d.TAGS, Q, 1 - Q)
ERRORS = np.abs(np.float64(d.AMOUNTS) - d.GUESSES)
POISSON = d.GUESSES - special.xlogy(d.AMOUNTS, np.float64(d.GUESSES))
CLASS, TAG, REAL = (d.IDS, d.LOGITS), (d.TAGS, d.TAG_LOGITS), (d.AMOUNTS, d.GUESSES)


def mean(values):
    return lambda sample_weight: np.average(values, 0, sample_weight).mean()


def reference(f, *args):
    return functools.partial(f, *args)


CASES = [
    (losses.Crossentropy(), CLASS, reference(sk.log_loss, d.IDS, d.PROBABILITIES)),
    (losses.Crossentropy(), (np.float32(d.IDS)[:, None], d.LOGITS), mean(-np.log(OWN))),
    (losses.Crossentropy(), (d.SOFT, d.LOGITS), mean(-(d.SOFT * np.log(P)).sum(-1))),
    (losses.Crossentropy(from_logits=False), (d.IDS, d.PROBABILITIES), mean(-np.log(OWN))),
    (
        losses.Crossentropy(label_smoothing=0.2, weight=3),
        CLASS,
        mean(-3 * ((0.8 * d.ONE_HOT + 0.05) * np.log(P)).sum(-1)),
    ),
    (
        losses.BinaryCrossentropy(),
        (d.YES, d.SCORE[:, None]),
        reference(sk.log_loss, d.YES, Q[:, 0]),
    ),
    (losses.BinaryCrossentropy(from_logits=False), (d.TAGS, Q), mean(-np.log(TAG_OWN))),
    (
        losses.BinaryCrossentropy(label_smoothing=0.2),
        TAG,
        mean(-0.9 * np.log(TAG_OWN) - 0.1 * np.log1p(-TAG_OWN)),
    ),
    (
        losses.BinaryFocalCrossentropy(alpha=0.3),
        TAG,
        mean(-np.where(d.TAGS, 0.3, 0.7) * (1 - TAG_OWN) ** 2 * np.log(TAG_OWN)),
    ),
    (
        losses.CategoricalFocalCrossentropy(gamma=0.5),
        CLASS,
        mean(-0.25 * (1 - OWN) ** 0.5 * np.log(OWN)),
    ),
    (losses.KLDivergence(), (d.SOFT, d.LOGITS), mean(special.rel_entr(d.SOFT, P).sum(-1))),
    (losses.Hinge(), (d.YES, d.SCORE), reference(sk.hinge_loss, d.YES, d.SCORE)),
    (
        losses.SquaredHinge(),
        (2 * d.TAGS - 1, d.TAG_LOGITS),
        mean(np.maximum(1 - (2 * d.TAGS - 1) * d.TAG_LOGITS, 0) ** 2),
    ),
    (losses.CategoricalHinge(), CLASS, reference(sk.hinge_loss, *CLASS)),
    (losses.MeanSquaredError(), REAL, reference(sk.mean_squared_error, *REAL)),
    (losses.MeanAbsoluteError(), REAL, reference(sk.mean_absolute_error, *REAL)),
    (
        losses.MeanAbsolutePercentageError(weight=0.01),
        REAL,
        reference(sk.mean_absolute_percentage_error, *REAL),
    ),
    (losses.MeanSquaredLogarithmicError(), REAL, reference(sk.mean_squared_log_error, *REAL)),
    (losses.Poisson(), REAL, mean(POISSON)),
    (losses.Poisson(log_input=True), (d.AMOUNTS, np.log(d.GUESSES)), mean(POISSON)),
    (losses.Huber(delta=0.7), REAL, mean(special.huber(0.7, ERRORS))),
    (losses.LogCosh(), REAL, mean(np.log(np.cosh(ERRORS)))),
    (losses.CosineSimilarity(), REAL, mean(-np.diag(sk.pairwise.cosine_similarity(*REAL)))),
]


@pytest.mark.parametrize(("loss", "arrays", "expected"), CASES, ids=[c[0].name for c in CASES])
def test_value_and_harmless_labels_under_weight_zero(loss, arrays, expected):
    y_true, y_pred = arrays
    bad = np.where(d.WEIGHTS == 0, np.nan if y_true.dtype.kind == "f" else 99, y_true.T).T

    @jax.jit
    def run(y_true, bad, y_pred, weights):
        weighted = jax.value_and_grad(lambda p: loss(bad, p, weights))(y_pred)
        return loss(y_true, y_pred), *weighted

    plain, weighted, gradient = jax.device_get(run(y_true, bad, y_pred, d.WEIGHTS))
    assert plain == pytest.approx(expected(sample_weight=None), rel=1e-4)
    assert weighted == pytest.approx(expected(sample_weight=d.WEIGHTS), rel=1e-4)
    assert np.isfinite(gradient).all() and gradient.any()
    assert not gradient[d.WEIGHTS == 0].any()


def test_every_exported_loss_trains_and_is_logged():
    names = [name for name in losses.__all__ if name != "Loss"]
    assert {type(case[0]).__name__ for case in CASES} | {"L1", "L2"} == set(names)
    options = {"Poisson": {"log_input": True}}  # These predictions have either sign.
    terms = [getattr(losses, name)(**options.get(name, {})) for name in names]
    model = adapters.Model(
        lambda params, x: x * params, loss=terms, optimizer=optax.sgd(1e-10), params=np.float32(1)
    )
    history = model.fit(d.LOGITS, d.ONE_HOT, batch_size=20, verbose=0).history
    logs = model.evaluate(d.LOGITS, d.ONE_HOT, batch_size=20, verbose=0)
    assert set(logs) == {"loss", *(term.name for term in terms)} <= set(history)
    assert logs["loss"] == pytest.approx(sum(logs[term.name] for term in terms))
    scale = float(model.params)
    trained = special.softmax(scale * np.float64(d.LOGITS), -1)
    assert scale != 1
    assert logs["crossentropy"] == pytest.approx(sk.log_loss(d.IDS, trained), rel=1e-5)


@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_rows_count_alike_at_any_batch_size(batch_size):
    errors = np.float32([1, 1, 1, 1, 6])
    scalar = {"scalar": lambda y_true, y_pred: abs(y_true - y_pred).mean()}
    logs = d.evaluate(0 * errors, errors, None, batch_size, loss="mae", metrics=scalar)
    assert logs == pytest.approx({"loss": 2.0, "scalar": 2.0})


@pytest.mark.parametrize(("weights", "expected"), [([1, 3], 2.5), ([0, 2], 3)])
def test_loss_and_metric_share_one_weighting_rule(weights, expected):
    def own(y_true, y_pred, sample_weight):
        return (sample_weight * abs(y_true - y_pred)).sum() / sample_weight.sum()

    metrics = ["mae", losses.MeanAbsoluteError(name="as_metric"), own]
    logs = d.evaluate(
        np.zeros(2), np.float32([1, 3]), np.float32(weights), 1, loss="mae", metrics=metrics
    )
    assert logs == pytest.approx(dict.fromkeys(["loss", "mae", "as_metric", "own"], expected))


@pytest.mark.parametrize("batch_size", [3, 10])
def test_padding_counts_the_same_as_a_mask_or_as_an_ignored_label(batch_size):
    ids, logits, kept = d.IDS.reshape(10, 6), d.LOGITS.reshape(10, 6, -1), d.WEIGHTS != 0
    padded = np.where(kept.reshape(10, 6), ids, -100)
    masked = d.evaluate(padded, logits, np.float32(padded >= 0), batch_size, loss="crossentropy")
    loss = losses.Crossentropy(ignore_label=-100)
    ignored = d.evaluate(padded, logits, None, batch_size, loss=loss)
    assert masked["loss"] == pytest.approx(-np.log(OWN[kept]).mean(), rel=1e-5)
    assert ignored["loss"] == pytest.approx(masked["loss"], rel=1e-5)


@pytest.mark.parametrize("name", ["Crossentropy", "KLDivergence", "CategoricalFocalCrossentropy"])
def test_a_class_ruled_out_by_minus_infinity_gives_no_nan(name):
    f = jax.jit(jax.value_and_grad(lambda p: getattr(losses, name)()([[1.0, 0, 0]], p)))
    value, gradient = f(np.float32([[0, 0, -np.inf]]))
    assert value == pytest.approx(np.log(2) * (1 / 16 if "Focal" in name else 1))
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("argument", ["loss", "metrics"])
def test_poisson_is_loud_about_a_negative_rate_or_count(argument):
    counts, rates = np.float32([1, 0]), np.float32([2, -0.5])
    with pytest.raises(ValueError, match=r"-0\.5.*log_input=True"):
        d.evaluate(counts, rates, **{argument: "poisson"})
    with pytest.raises(ValueError, match="label -1"):
        d.evaluate(-counts, abs(rates), **{argument: "poisson"})


def test_penalties_cover_the_chosen_paths_once():
    params = {"a": {"kernel": np.float32([1, -2, 0]), "bias": np.float32([3])}}
    assert losses.L1()(params=params) == pytest.approx(0.06)
    assert losses.L2(weight=2, paths=["*/kernel", "a/k*"])(params=params) == 10
    gradient = jax.grad(lambda p: losses.L1(weight=1)(params=p))(params)
    np.testing.assert_array_equal(gradient["a"]["kernel"], [1, -1, 0])
    with pytest.raises(ValueError, match="'a/kernal' matches nothing"):
        losses.L2(paths="a/kernal")(params=params)


OPTAX = {
    "softmax_cross_entropy_with_integer_labels multiclass_hinge_loss": CLASS,
    "multiclass_perceptron_loss multiclass_sparsemax_loss ntxent": CLASS,
    "softmax_cross_entropy safe_softmax_cross_entropy": (d.SOFT, d.LOGITS),
    "poly_loss_cross_entropy ranking_softmax_loss dice_loss": (d.ONE_HOT, d.LOGITS),
    "multiclass_generalized_dice_loss": (d.ONE_HOT, d.LOGITS),
    "sigmoid_binary_cross_entropy sigmoid_focal_loss sparsemax_loss binary_dice_loss": TAG,
    "hinge_loss perceptron_loss": (2 * d.TAGS - 1, d.TAG_LOGITS),
    "squared_error l2_loss huber_loss log_cosh cosine_similarity cosine_distance": REAL,
    "kl_divergence generalized_kl_divergence": (d.SOFT, np.log(d.PROBABILITIES)),
    "kl_divergence_with_log_targets": (np.log(d.SOFT), np.log(d.PROBABILITIES)),
}


@pytest.mark.parametrize(
    ("name", "arrays"),
    [(name, arrays) for names, arrays in OPTAX.items() for name in names.split()],
)
def test_optax_losses_work_as_they_are(name, arrays):
    f = getattr(optax.losses, name)
    ours, theirs = jax.jit(lambda y, p: (losses.Loss(f)(y, p), f(p, y).mean()))(*arrays)
    assert ours == pytest.approx(float(theirs), rel=1e-5)
    assert losses.Loss(f).name == name
