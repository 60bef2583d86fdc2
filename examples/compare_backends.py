"""Train the same small network, written natively in each framework, with the same three calls.

The networks are in examples/backends/. The data are scikit-learn's handwritten digits.

Run: python examples/compare_backends.py
"""

import importlib.util
import time

import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import adapters

SCRIPTS = {
    "Flax linen": "with_linen",
    "Flax NNX": "with_nnx",
    "Haiku": "with_haiku",
    "Equinox": "with_equinox",
    "Keras": "with_keras",
    "adapters.Module": "with_module",
    "Plain functions": "with_function",
    "linen + Equinox": "with_chain",
    "Treex": "with_treex",
    "PyTorch": "with_torch",
}
TARGET = 0.95


def main() -> None:
    x, y = load_digits(return_X_y=True)
    x_train, x_test, y_train, y_test = train_test_split(x / 16, y, stratify=y, random_state=0)
    print(f"Training on {len(x_train):,} digits, testing on {len(x_test)}. Guessing scores 0.100.")
    print(f"\n{'Backend':<17}{'Accuracy':>9}{'Seconds':>9}")

    short = []
    for name, script in SCRIPTS.items():
        if name == "Treex":  # The `examples` extra cannot install it.
            try:
                adapters.enable_treex()
            except ImportError as error:
                print(f"{name:<17} {error}")
                continue
        if name == "PyTorch" and not importlib.util.find_spec("torch"):  # It is a large download.
            print(f'{name:<17} To train it too: pip install ".[torch]"')
            continue
        network = importlib.import_module(f"backends.{script}").network()

        start = time.perf_counter()
        model = adapters.Model(
            network, loss="crossentropy", metrics=["accuracy"], optimizer=optax.adam(3e-3)
        )
        model.fit(x_train, y_train, epochs=20, drop_remainder=True, verbose=0)
        accuracy = model.evaluate(x_test, y_test, batch_size=len(x_test), verbose=0)["accuracy"]

        print(f"{name:<17}{accuracy:>9.3f}{time.perf_counter() - start:>9.1f}", flush=True)
        if accuracy < TARGET:
            short.append(name)

    print("\nSeconds cover compiling, 20 epochs and the test.")
    if short:
        raise SystemExit(f"Expected an accuracy of at least {TARGET} from {', '.join(short)}.")


if __name__ == "__main__":
    main()
