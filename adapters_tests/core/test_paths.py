from typing import NamedTuple

import pytest

from adapters._core import paths


class Layer(NamedTuple):
    weight: int


def test_keys_indices_and_fields_are_joined():
    tree = {"layers": [Layer(1), None, {0: 2}]}
    assert paths.by_path(tree, "net") == {"net/layers/0/weight": 1, "net/layers/2/0": 2}
    assert paths.replace_by_path(tree, {"layers/2/0": 5}) == {"layers": [Layer(1), None, {0: 5}]}


def test_two_leaves_of_one_spelling_both_survive():
    tree = {"a/b": 1, "a": {"b": 2}}
    assert paths.by_path(tree) == {"a/b": 2, "a/b#1": 1}
    assert paths.map_by_path(lambda _, leaf: -leaf, tree) == {"a/b": -1, "a": {"b": -2}}


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("net", True), ("net/", True), ("*/bias", True), ("net/dense_1", False), ("dense_10", False)],
)
def test_a_glob_names_a_path_or_a_whole_layer(pattern, expected):
    assert paths.matches(pattern, "net/dense_10/bias") is expected


def test_the_first_pattern_wins_and_each_must_count():
    known = ["head/w", "body/w"]
    assert paths.first_matches("rule", ["head", "*"], known) == {"head/w": "head", "body/w": "*"}
    with pytest.raises(ValueError, match="'head' has no effect"):
        paths.first_matches("rule", ["*", "head"], known)
    with pytest.raises(ValueError, match=r"matches nothing\. Did you mean 'head/w'"):
        paths.first_matches("rule", ["haed/w"], known)


def test_names():
    assert list(map(paths.snake_case, ["MLPBlock", "F1Score"])) == ["mlp_block", "f1_score"]
    assert paths.unused_name("a", ["a", "a_1"]) == "a_2"
