"""Seeded predictions and labels, and a model that only passes its inputs on."""

import numpy as np

import adapters

ROWS, CLASSES = 60, 4
_rng = np.random.default_rng(0)

IDS = _rng.integers(CLASSES, size=ROWS)
ONE_HOT = np.eye(CLASSES, dtype=np.float32)[IDS]
LOGITS = (2 * _rng.normal(size=(ROWS, CLASSES)) + 2 * ONE_HOT).astype(np.float32)
PROBABILITIES = np.exp(LOGITS) / np.exp(LOGITS).sum(-1, keepdims=True)
SOFT = _rng.dirichlet(np.ones(CLASSES), ROWS).astype(np.float32)
TAGS = _rng.integers(2, size=(ROWS, CLASSES))
TAG_LOGITS = (2 * _rng.normal(size=TAGS.shape) + 2 * TAGS - 1).astype(np.float32)
YES, SCORE = TAGS[:, 0], TAG_LOGITS[:, 0]
AMOUNTS = _rng.uniform(1, 5, (ROWS, CLASSES)).astype(np.float32)
GUESSES = (AMOUNTS * _rng.uniform(0.3, 1.7, AMOUNTS.shape)).astype(np.float32)
WEIGHTS = (_rng.uniform(0.1, 3, ROWS) * (_rng.random(ROWS) > 0.2)).astype(np.float32)


def sigmoid(logits):
    return 1 / (1 + np.exp(-np.float64(logits)))


def evaluate(y_true, y_pred, weights=None, batch_size=25, **scorers):
    model = adapters.Model(lambda x: x, **scorers)
    return model.evaluate(y_pred, y_true, sample_weight=weights, batch_size=batch_size, verbose=0)
