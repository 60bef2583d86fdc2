"""Each metric, batch by batch, against scikit-learn on the whole data."""

import functools

import jax
import numpy as np
import optax
import pytest
from sklearn import metrics as sk

import adapters
from adapters import metrics
from adapters_tests.losses import data as d
from adapters_tests.tools import identity

KEY = jax.random.key(0)
CHOSEN, TAGGED = d.LOGITS.argmax(-1), d.TAG_LOGITS > 0
BY_CLASS = {
    metrics.Precision: sk.precision_score,
    metrics.Recall: sk.recall_score,
    metrics.F1Score: sk.f1_score,
}
AVERAGES = ["micro", "macro", "weighted", None]
STEPWISE = sk.average_precision_score
given = functools.partial


def averaged(y_true, y_pred, averages, **options):
    return [
        (cls(average=average, **options), given(f, y_true, y_pred, average=average))
        for cls, f in BY_CLASS.items()
        for average in averages
    ]


def many_classes(**options):
    return [
        (metrics.Accuracy(**options), given(sk.accuracy_score, d.IDS, CHOSEN)),
        (metrics.TopKAccuracy(k=2, **options), given(sk.top_k_accuracy_score, d.IDS, d.LOGITS)),
        (metrics.ConfusionMatrix(**options), given(sk.confusion_matrix, d.IDS, CHOSEN)),
        (metrics.F1Score(**options), given(sk.f1_score, d.IDS, CHOSEN, average="macro")),
        (metrics.AUC(**options), given(sk.roc_auc_score, d.ONE_HOT, d.PROBABILITIES)),
        (metrics.AUC(curve="AP", **options), given(STEPWISE, d.ONE_HOT, d.PROBABILITIES)),
        (
            metrics.Perplexity(**options),
            lambda **weights: np.exp(sk.log_loss(d.IDS, d.PROBABILITIES, **weights)),
        ),
    ]


def two_classes(**options):
    likely = d.sigmoid(d.SCORE) > 0.8
    return [
        (metrics.Accuracy(**options), given(sk.accuracy_score, d.YES, d.SCORE > 0)),
        (metrics.BinaryAccuracy(threshold=0.8, **options), given(sk.accuracy_score, d.YES, likely)),
        (metrics.Recall(threshold=0.8, **options), given(sk.recall_score, d.YES, likely)),
        (metrics.ConfusionMatrix(**options), given(sk.confusion_matrix, d.YES, d.SCORE > 0)),
        (metrics.AUC(**options), given(sk.roc_auc_score, d.YES, d.SCORE)),
        (metrics.AUC(curve="AP", **options), given(STEPWISE, d.YES, d.SCORE)),
        *averaged(d.YES, d.SCORE > 0, ["binary", "macro"], **options),
    ]


def regression(*arrays):
    r2 = given(sk.r2_score, *map(np.float64, arrays))
    return [
        (metrics.MeanAbsoluteError(), given(sk.mean_absolute_error, *arrays)),
        (metrics.MeanSquaredError(), given(sk.mean_squared_error, *arrays)),
        (metrics.RootMeanSquaredError(), lambda **w: sk.mean_squared_error(*arrays, **w) ** 0.5),
        (metrics.R2Score(), r2),
        (metrics.R2Score(class_aggregation=None), given(r2, multioutput="raw_values")),
        (
            metrics.R2Score(class_aggregation="variance_weighted_average"),
            given(r2, multioutput="variance_weighted"),
        ),
    ]


COSINES = np.diag(sk.pairwise.cosine_similarity(d.AMOUNTS, d.GUESSES))
FAR = d.AMOUNTS[:, 0] + np.float32(1e4), d.GUESSES[:, :1] + np.float32(1e4)
GROUPS = {
    "classes": (d.IDS, d.LOGITS, many_classes() + averaged(d.IDS, CHOSEN, AVERAGES)),
    "one-hot": (d.ONE_HOT, d.LOGITS, many_classes()),
    "binary": (d.YES, d.SCORE[:, None], two_classes()),
    "probability": (d.YES[:, None], d.sigmoid(d.SCORE), two_classes(from_logits=False)),
    "multi-label": (
        d.TAGS,
        d.TAG_LOGITS,
        [
            (metrics.AUC(multi_label=True), given(sk.roc_auc_score, d.TAGS, d.TAG_LOGITS)),
            (metrics.AUC(multi_label=True, curve="AP"), given(STEPWISE, d.TAGS, d.TAG_LOGITS)),
            (metrics.BinaryAccuracy(), lambda **w: 1 - sk.hamming_loss(d.TAGS, TAGGED, **w)),
            *averaged(d.TAGS, TAGGED, AVERAGES, multi_label=True),
        ],
    ),
    "outputs": (
        d.AMOUNTS,
        d.GUESSES,
        [
            *regression(d.AMOUNTS, d.GUESSES),
            (
                metrics.CosineSimilarity(),
                lambda sample_weight: np.average(COSINES, 0, sample_weight),
            ),
        ],
    ),
    "large mean": (*FAR, regression(*FAR)),
}


def assert_equal_values(cases, y_true, y_pred, weights, batch_size, row_weights):
    named = {f"{i}_{metric.name}": metric for i, (metric, _) in enumerate(cases)}
    logs = d.evaluate(y_true, y_pred, weights, batch_size, metrics=named)
    for name, (_, expected) in zip(named, cases, strict=True):
        tolerance = 2e-3 if "auc" in name else 2e-5
        wanted = expected(sample_weight=row_weights)
        np.testing.assert_allclose(logs[name], wanted, rtol=tolerance, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("weights", [None, d.WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize("group", GROUPS)
def test_values_equal_scikit_learns(group, weights):
    y_true, y_pred, cases = GROUPS[group]
    rng = np.random.default_rng([list(GROUPS).index(group), weights is None])
    batch_size = int(rng.integers(1, d.ROWS))
    assert_equal_values(cases, y_true, y_pred, weights, batch_size, weights)


def test_sequences_with_an_ignored_label():
    kept = d.WEIGHTS != 0
    padded, logits = np.where(kept, d.IDS, -100).reshape(10, 6), d.LOGITS.reshape(10, 6, -1)
    assert_equal_values(many_classes(ignore_label=-100), padded, logits, None, 5, 1.0 * kept)


def test_every_exported_metric_runs_through_fit():
    every = [getattr(metrics, n)() for n in metrics.__all__ if n not in ("Metric", "Mean", "Whole")]
    model = adapters.Model(
        lambda params, x: x * params, "crossentropy", every, optax.sgd(0.0), params=np.float32(1)
    )
    history = model.fit(d.LOGITS, d.ONE_HOT, batch_size=20, epochs=2, verbose=0).history
    logs = model.evaluate(d.LOGITS, d.ONE_HOT, batch_size=60, verbose=0)
    for metric in every:
        np.testing.assert_allclose(history[metric.name][1], logs[metric.name], rtol=1e-4)
    lower = {metric.name for metric in every if metric.higher_is_better is False}
    assert lower == {name for name in logs if name.endswith(("_error", "perplexity"))}
    assert [m.name for m in every if m.higher_is_better is None] == ["confusion_matrix"]


def one_batch(metric, *arrays, **offer):
    return jax.jit(lambda: metric.init(KEY)(*arrays, **offer).preds)()


def test_rmse_is_not_a_mean_of_batches():
    logs = d.evaluate(np.zeros(4), np.float32([0, 0, 2, 2]), None, 2, metrics=["rmse"])
    assert logs["rmse"] == pytest.approx(2**0.5)


def test_logits_are_cut_at_zero():
    assert one_batch(metrics.Accuracy(), [1, 0], [0.2, -0.2]) == 1


def test_a_batch_with_no_weight_gives_no_nan():
    names = ["accuracy", "f1", "auc", "r2", "rmse", "perplexity", "confusion_matrix"]
    logs = d.evaluate(d.ONE_HOT, d.LOGITS, np.arange(d.ROWS) >= 20, 20, metrics=names)
    assert all(np.isfinite(logs[name]).all() for name in names)


def test_a_class_that_never_occurs_is_left_out_of_the_macro_average():
    assert one_batch(metrics.F1Score(), [0, 1], [[1.0, 0, 0], [0, 1, 0]]) == 1


def test_tied_and_nan_scores_earn_no_free_hits():
    assert one_batch(metrics.TopKAccuracy(k=1), [0, 1, 2, 3], np.zeros((4, 4))) == 0.25
    assert one_batch(metrics.TopKAccuracy(k=2), [0, 3], np.full((2, 4), np.nan)) == 0
    assert one_batch(metrics.AUC(), [0, 1], [0.5, 0.5]) == 0.5
    assert np.isnan(one_batch(metrics.AUC(), [0, 1], [np.nan, 1.0]))
    assert np.isnan(one_batch(metrics.AUC(), [1, 1], [0.0, 1.0]))


@pytest.mark.costly
@pytest.mark.parametrize(("centre", "scale"), [(0, 0.1), (0, 3), (0, 100), (30, 3), (-200, 20)])
def test_auc_resolves_timid_and_confident_logits(centre, scale):
    rng = np.random.default_rng(1)
    labels = rng.integers(2, size=5000)
    logits = np.float32(centre + scale * (rng.normal(size=5000) + labels))
    expected = pytest.approx(sk.roc_auc_score(labels, logits), abs=3e-4)
    assert one_batch(metrics.AUC(), labels, logits) == expected
    assert one_batch(metrics.AUC(), labels, np.stack([0 * logits, logits], -1)) == expected


@pytest.mark.parametrize("scale", [0.1, 1, 100])
def test_auc_resolves_precision_for_a_rare_class(scale):
    rng = np.random.default_rng(1)
    labels = rng.random(5000) < 0.05
    logits = np.float32(scale * (rng.normal(size=5000) + labels))
    figure = one_batch(metrics.AUC(curve="AP"), labels, logits)
    assert figure == pytest.approx(STEPWISE(labels, logits), abs=5e-3)


@pytest.mark.parametrize(
    ("labels", "interpolated", "stepwise"),
    [([0, 1], 1 - np.log(2), 0.5), ([1, 0], 1, 1), ([1, 1], 1, 1), ([0, 0], np.nan, np.nan)],
)
def test_precision_recall_areas_of_two_rows(labels, interpolated, stepwise):
    names = ["pr_auc", "average_precision"]
    logs = d.evaluate(np.array(labels), np.float32([3, -3]), None, 1, metrics=names)
    np.testing.assert_allclose([logs[name] for name in names], [interpolated, stepwise])


@pytest.mark.parametrize("name", ["pr_auc", "average_precision"])
def test_monitors_want_more_precision(name):
    model = adapters.Model(
        lambda params, x: x * params, "bce", name, optax.sgd(0.5), params=np.float32(-1)
    )
    stopping = adapters.callbacks.EarlyStopping(name, patience=9)
    values = model.fit(d.SCORE, d.YES, epochs=3, callbacks=[stopping], verbose=0).history[name]
    assert stopping.best == max(values) > min(values)


def test_an_unknown_curve_is_refused():
    with pytest.raises(ValueError, match=r"curve='PRC'.*'PR'"):
        metrics.AUC(curve="PRC")


@pytest.mark.parametrize(("error", "expected"), [(0, 1), (1, 0), (np.nan, np.nan)])
def test_r2_of_constant_labels(error, expected):
    labels = np.full(7, 0.1, np.float32)
    np.testing.assert_equal(float(one_batch(metrics.R2Score(), labels, labels + error)), expected)


def test_r2_of_a_large_mean_over_many_batches_after_one_without_weight():
    rng = np.random.default_rng(2)
    labels = np.float32(1e4 + rng.normal(size=20_000))
    preds = np.float32(labels + rng.normal(size=20_000) / 2)
    weights = np.float32(np.arange(20_000) >= 8)
    expected = sk.r2_score(np.float64(labels), np.float64(preds), sample_weight=weights)
    logs = d.evaluate(labels, preds, weights, 8, metrics=["r2"])
    assert logs["r2"] == pytest.approx(expected, abs=1e-6)


@pytest.mark.costly
def test_counts_stay_exact_past_two_to_the_24():
    rows, labels = 4099, np.zeros(4099, int)
    logits = np.float32(np.arange(rows) == 0)
    batches = ((logits, labels) for _ in range(9001))
    logs = identity(metrics=["confusion_matrix", "accuracy"]).evaluate(batches, verbose=0)
    np.testing.assert_array_equal(logs["confusion_matrix"], [[9001 * 4098, 9001], [0, 0]])
    assert logs["accuracy"] == 4098 / 4099


def test_sums_keep_large_integers_and_infinity():
    values = [np.int32(2**24 + 1), np.uint32(2**31 - 1), np.float32(np.inf), np.bool_(True)]

    class Totals(metrics.Metric):
        def sums(self):
            return values

        def result(self, sums):
            return sums

    logs = identity(metrics=Totals()).evaluate(np.zeros(2), batch_size=1, verbose=0)
    assert list(logs.values()) == [2**25 + 2, 2**32 - 2, np.inf, 2]


def test_a_contribution_does_not_depend_on_rows_length_or_weights():
    for metric, _ in many_classes():
        first, second = (
            jax.eval_shape(
                metric.init(KEY), np.zeros(shape), np.zeros((*shape, 4)), sample_weight=w
            )
            for shape, w in [((3, 1), None), ((5, 7), np.ones(5))]
        )
        assert first.states == second.states


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (metrics.Recall(threshold=0.3), "multi_label"),
        (metrics.Recall(average="binary"), "4 classes"),
    ],
)
def test_options_that_do_not_fit_several_classes(metric, message):
    with pytest.raises(ValueError, match=message):
        one_batch(metric, d.IDS, d.LOGITS)
