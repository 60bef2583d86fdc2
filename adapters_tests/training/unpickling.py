"""Trains the pickled model in a folder, in a process that has seen nothing of it."""

import sys
from pathlib import Path

import joblib

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    model = joblib.load(folder / "model")

    from adapters_tests.training.test_copying import outcome

    joblib.dump(outcome(model), folder / "outcome")
