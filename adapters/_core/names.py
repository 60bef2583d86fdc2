"""What the names of arguments and attributes mean."""

import inspect
import re

NEGATED = ("deterministic", "inference", "use_running_average", "eval_mode", "inference_mode")
SYNONYMS = {
    "training": (
        *("train", "is_training", "is_train", "train_mode", "training_mode"),
        *("enable_dropout", "update_stats", *NEGATED),
    ),
    "rng": ("key",),
    "states": ("state",),
    "y_true": ("target", "targets", "labels"),
    "y_pred": ("preds", "predictions", "logits", "predictor_outputs"),
    "x": ("inputs",),
}
SCORER_NAMES = {
    **{"module": "module", "model": "module", "batch": "batch", "grads": "grads"},
    **{"y": "y_true", "ys": "y_true", "xs": "x"},
}
"""Arguments of a loss or metric that are filled only if they have no default, and by what."""
MODULE_NAMES = ("training", "rng", "initializing")
"""What every module may ask for."""

_MEANING = {synonym: name for name, synonyms in SYNONYMS.items() for synonym in synonyms}
LIKE_A_MODE = re.compile(r"(^|_)(train|training|eval|inference)(_mode)?$")
_LIKE_A_KEY = re.compile(r"(^|_)p?rngs?(_|$)|_key$")


class Labels:
    """In a signature of inputs, the annotation of one that takes the labels, whatever its name."""


def meaning(name: str) -> str:
    """The name on offer of which this is a synonym, or else the name itself."""
    return _MEANING.get(name, name)


def mode_value(name: str, training: bool) -> bool | None:
    """What a flag called `name` holds in this mode, or None if the name is not a mode flag."""
    if meaning(name) != "training":
        return None
    return not training if name in NEGATED else training


def is_loss_name(name: str) -> bool:
    """Whether a collection, a class or a sown value is called "aux_loss", `KLLoss` or the like."""
    return name.lower().endswith(("loss", "losses"))


def may_take_key(parameter: inspect.Parameter) -> bool:
    """Whether an argument such as `z_rng` gets a key when no input fills it."""
    return parameter.default is parameter.empty and bool(_LIKE_A_KEY.search(parameter.name))


def may_take_labels(parameter: inspect.Parameter) -> bool:
    """Whether an input gets the labels when `x` does not fill it.

    `labels=None` does not: many modules return a loss in place of their output when given them.
    """
    if parameter.annotation is Labels or parameter.name == "y_true":
        return True
    return meaning(parameter.name) == "y_true" and parameter.default is parameter.empty
