import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adapters
from adapters import nn
from adapters_tests.tools import by_path

X = np.full((6, 4), 100, "float32")


def rows(text):
    """Each line's cells, by its first."""
    return {cells[0]: cells[1:] for cells in (re.split(r"  +", ln) for ln in text.splitlines())}


def summarize(module, x):
    return adapters.Model(module).summary(x)


def test_every_weight_is_listed_and_counted(family, capsys):
    model = adapters.Model(family.classifier())
    text = model.summary(X)
    assert capsys.readouterr().out.strip() == text
    table = rows(text)
    assert table["(model)"] == ["(6, 3) float32"]
    assert table["Trainable"] == ["75", "300"]  # 4 x 8, 2 x 8 for BatchNorm, 8 x 3 + 3.
    model.init(X)
    for kind, tree in (("trainable", model.params), ("state", model.states)):
        for path, leaf in by_path(tree).items():
            assert table[path][:4] == [kind, str(leaf.shape), str(leaf.dtype), str(leaf.size)]
    count = sum(leaf.size for leaf in jax.tree.leaves(model.states))
    assert (table["Not trainable"][0], table["Total"][0]) == (str(count), str(count + 75))


@pytest.mark.costly
def test_frozen_weights_are_not_trainable_and_nothing_changes(family):
    model = adapters.Model(family.classifier(), freeze=family.BODY)
    model.init(X)
    before = jax.tree.map(jnp.copy, (model.params, model.states))
    text = model.summary(X)
    assert rows(text)["Trainable"][0] == "27" and text.count(" frozen ") == 3
    assert jax.tree.all(jax.tree.map(jnp.array_equal, before, (model.params, model.states)))


def test_layers_come_in_calling_order_from_shapes_alone():
    net = nn.Sequential(
        nn.Linear(10**6, use_bias=False), nn.BatchNorm(), lambda x: {"y": (x, None)}
    )
    text = summarize(net, jax.ShapeDtypeStruct((2, 10**6), "float32"))
    table = rows(text)
    assert list(table)[2:5] == ["linear", "batch_norm", "(model)"]
    assert table["linear"] == ["(2, 1000000) float32"]
    assert table["(model)"] == ["{y: [(2, 1000000) float32, None]}"]
    assert table["linear/kernel"][-2:] == ["1,000,000,000,000", "4,000,000,000,000"]


def test_names_are_shown_whole_and_as_plain_text():
    name = "[bold red]" + "w" * 200
    text = summarize(nn.Sequential(nn.Linear(2, name=name), nn.Linear(2, name="\x1b[1m")), X)
    assert f"{name}/kernel" in rows(text) and "\x1b" not in text
    assert len(repr(text)) < 40


def test_a_model_with_no_weights():
    table = rows(summarize(lambda x: x[:, 0], X))
    assert table["(model)"] == ["(6,) float32"] and table["Total"] == ["0", "0"]
