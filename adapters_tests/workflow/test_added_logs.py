"""What callbacks add to the logs, and what an ensemble's callbacks hear."""

import csv

import jax
import pytest

import adapters
from adapters import callbacks
from adapters_tests.tools import linear, points

X, _ = points()
FIT = {"x": X, "y": X[:, 0], "batch_size": 8, "validation_data": (X, X[:, 0])}
BLEU = callbacks.LambdaCallback(
    on_epoch_end=lambda epoch, logs: logs.update(bleu=epoch + 0.5),
    on_log=lambda step, logs: logs.update(memory=step),
)


@pytest.mark.parametrize(
    "options", [{"epochs": 2}, {"max_steps": 10}, {"max_steps": 10, "log_every": 4}], ids=str
)
def test_they_are_printed_once_and_before_what_callbacks_say(capsys, tmp_path, options):
    saver = callbacks.ModelCheckpoint(tmp_path / "{epoch}", verbose=1)
    linear().fit(**FIT, **options, callbacks=[saver, BLEU], verbose=2)
    printed = capsys.readouterr().out
    assert printed.count("bleu: 0.5000") == printed.count("bleu: 1.5000") == 1
    assert ("memory: 8.0000" in printed) == ("log_every" in options)
    assert printed.index("loss") < printed.index("Saved")


def test_a_file_by_steps_has_them_once_also_after_a_resume(tmp_path):
    for epochs in (1, 2):
        hooks = [callbacks.CSVLogger(tmp_path / "log.csv"), BLEU]
        options = {"log_every": 5, "checkpoint_dir": tmp_path / "run", "verbose": 0}
        linear().fit(**FIT, epochs=epochs, callbacks=hooks, **options)
    rows = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
    found = [(row["step"], row["bleu"]) for row in rows if row["bleu"] != "NA"]
    assert found == [("5", "0.5"), ("10", "1.5")]


def test_a_members_callback_hears_of_its_own_validation():
    heard = []

    class Listener(callbacks.EarlyStopping):
        def on_test_begin(self, logs=None):
            heard.append("begin")

        def on_test_batch_end(self, batch, logs=None):
            heard.append(batch)

        def on_test_end(self, logs=None):
            heard.append(logs["loss"])

    ensemble = adapters.Ensemble(lambda seed: linear(seed=seed), seed=range(2))
    history = ensemble.fit(**FIT | {"batch_size": 20}, callbacks=[Listener()], verbose=0).history
    assert heard == ["begin", "begin", 0, 0, 1, 1, *history["val_loss"][0]]


def test_an_undecodable_name_reaches_tensorboard(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    name = b"caf\xe9".decode(errors="surrogateescape")
    model = adapters.Model(
        lambda p, x: x @ p[name], {name: "mse"}, None, "sgd", params={name: X[0]}
    )
    model.fit(X, X[:, 0], callbacks=[callbacks.TensorBoard(tmp_path, 1)], verbose=0)
    tags = reader.EventAccumulator(str(tmp_path / "train")).Reload().Tags()
    assert r"epoch_caf\udce9" in tags["scalars"]
    assert tags["histograms"] == [r"caf\udce9"]


def test_a_summary_after_a_loss_that_calls_the_module_in_its_own_way(family):
    def preference(module, batch):
        return module(batch["chosen"]).sum((1, 2)) - module(batch["rejected"]).sum((1, 2))

    def by_row(module, batch):
        return preference(jax.vmap(module), batch)

    loss = by_row if family.__name__.endswith("equinox") else preference
    model, tokens = adapters.Model(family.tagger(3), loss, None, "sgd"), (X > 0).astype(int)
    model.fit({"chosen": tokens, "rejected": 1 + tokens}, epochs=0, verbose=0)
    assert "(50, 8)" in model.summary()
