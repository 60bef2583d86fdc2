"""What the `meta` of a model's save must hold. docs/file-format.md explains each key."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, NoReturn

from adapters._storage import forms, omitted
from adapters._storage.forms import Form, OrNull, Rule
from adapters._storage.packing import unpack

# No bytes in the file vouch for these shapes, so the limit is all that holds them.
_NODE_SHAPE = forms.shape_within(38)


class Meta(dict[str, Any]):
    """The `meta` of the file at `path`, which is at fault if a reader misses a key."""

    def __init__(self, fields: dict[str, Any], path: Path) -> None:
        super().__init__(fields)
        self._path = path

    def __missing__(self, key: str) -> NoReturn:
        raise forms.damaged(self._path, f"its meta lacks {key!r}")


def check(meta: dict[str, Any], arrays: Collection[str]) -> None:
    """Raise `Malformed` if this is a model's save and its `meta` is unsound. Others are free."""
    forms.check(meta, {"omitted?": omitted.FORM}, "its meta")
    if "rng" not in arrays and "has_optimizer" not in meta:
        return
    forms.check(meta, _MODEL, "its meta")
    if "run" in meta or "identity" in meta:
        forms.check(meta, _CHECKPOINT, "its meta")
        unpack(meta["run"], dict.fromkeys([*arrays, *meta.get("omitted", {}).get("arrays", ())], 0))


def _is_node(node: Any) -> bool:
    """Whether this describes a tree of arrays. The cases are those that rebuild it, in order."""
    match node:
        case None:
            return True
        case {"shape": shape, "dtype": dtype}:
            return _NODE_SHAPE.holds(shape) and type(dtype) is str
        case {"dict": items} | {"fields": items}:
            return _has_sound_class(node) and type(items) is list and all(map(_is_item, items))
        case {"tuple": items} | {"list": items}:
            return type(items) is list and all(map(_is_node, items))
        case {"other": str(), "static": _, "children": list(items)}:
            return _has_sound_class(node) and all(map(_is_node, items))
        case {"other": str()}:
            return node.keys().isdisjoint(("class", "static", "children"))
    return False


def _is_item(item: Any) -> bool:
    match item:
        case [str() | int(), node]:
            return _is_node(node)
    return False


def _has_sound_class(node: dict[str, Any]) -> bool:
    match node.get("class"):
        case None | [str(), str()]:
            return True
    return False


def _tuple_of(count: int, names: str) -> Rule:
    def holds(node: Any) -> bool:
        match node:
            case {"tuple": list(items), **others} if not others:
                return len(items) == count and _is_node(node)
        return node == {"other": "unknown"} and count == 3

    return Rule(f"{names} with arrays that each have {_NODE_SHAPE.wanted}", holds)


_MODEL: Form = {
    "inputs": _tuple_of(3, "(x, y, sample_weight)"),
    "weights?": OrNull(_tuple_of(2, "(params, states)")),
    "columns": {"*": [str]},
    "use_ema": bool,
    "has_optimizer": bool,
    "frozen": [str],
    "accumulating": OrNull([str]),
    "preprocess?": OrNull([float]),
    "best?": {"monitor": str, "validation": [OrNull(int)], "value": float},
    "hyperparams?": {"initial": {"*": str}, "chosen": {"*": str}},
    "loss_inputs?": OrNull(_tuple_of(3, "(x, y, sample_weight)")),
    "lora?": {"*": {"rank": int, "alpha": float}},
}
_CHECKPOINT: Form = {"identity": {"seed": int, "loss": list}, "run": {"dict": dict}}
