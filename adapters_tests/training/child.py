"""A training script for tests to kill and to signal."""

import os
import signal
import sys
import threading
import time

import adapters
from adapters_tests import zoo
from adapters_tests.tools import classifier, points

X, Y = points(100)
FIT = {"batch_size": 8, "epochs": 3, "verbose": 0}
BY_STEPS = FIT | {"max_steps": 33, "log_every": 8, "validate_every": 16, "validation_split": 0.2}


def killed(family, folder, fit=FIT):
    """Dies at step 22, wherever the checkpoint in flight then stands."""

    class Kill(adapters.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if self.model.step == 22:
                os.kill(os.getpid(), signal.SIGKILL)

    model = classifier(zoo.load(family), 0.3)
    model.fit(X, Y, checkpoint_dir=folder, checkpoint_every=3, callbacks=[Kill()], **fit)


def killed_by_steps(family, folder):
    killed(family, folder, BY_STEPS)


def signalled(family, folder):
    """Trains on an endless epoch until a signal comes, then shows that the model works."""
    model = classifier(zoo.load(family), 0.3)

    def announce():
        while model.step < 1000:
            time.sleep(0.01)
        print("training")

    threading.Thread(target=announce, daemon=True).start()
    try:
        model.fit(X[:96], Y[:96], steps_per_epoch=10**9, checkpoint_dir=folder, **FIT)
    except KeyboardInterrupt:
        step = model.step
        model.save(os.path.join(folder, "after"))
        model.fit(X[:96], Y[:96], **FIT)
        restored = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        print("interrupted", len(model.predict(X)), model.step - step, restored)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits "ignore".
    globals()[sys.argv[1]](*sys.argv[2:])
