"""Scores generated digits for the other examples, with scikit-learn alone."""

import numpy as np
from numpy.typing import ArrayLike
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier


def judge_digits(samples: ArrayLike) -> None:
    """Draw and score rows of 64 pixels in [0, 1]; exit with an error unless they are digits.

    A sample is recognised if its 10 nearest real digits all have one label. The baseline gets
    each pixel's distribution right, and nothing else.
    """
    samples = np.clip(samples, 0, 1)
    x, y = load_digits(return_X_y=True)
    known, real, labels, _ = train_test_split(x / 16, y, random_state=0)
    classifier = KNeighborsClassifier(10).fit(known, labels)

    for row in np.hstack([sample.reshape(8, 8) for sample in samples[:5]]):
        print("".join(" .:*#"[round(4 * pixel)] * 2 for pixel in row))

    scores = {}
    print(f"\n{'':<20}{'Recognised':>11}{'Classes':>9}{'Distance to a real digit':>26}")
    shuffled = np.random.default_rng(0).permuted(real, axis=0)
    for name, images in (("independent pixels", shuffled), ("samples", samples), ("real", real)):
        votes = classifier.predict_proba(images) == 1
        distance = classifier.kneighbors(images, 1)[0].mean()
        scores[name] = recognised, classes = votes.any(axis=1).mean(), votes.any(axis=0).sum()
        print(f"{name:<20}{recognised:>11.0%}{classes:>9}{distance:>26.2f}")

    recognised, classes = scores["samples"]
    if recognised < 2 * scores["independent pixels"][0] or classes < 9:
        raise SystemExit("Expected twice the baseline's recognised share, in at least 9 classes.")
