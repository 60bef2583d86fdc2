"""What to tell someone who treats a `Model` as the Keras model in it, if that was not compiled."""

_ON_MODULE = (
    *("layers", "get_layer", "weights", "trainable_weights", "non_trainable_weights", "variables"),
    *("trainable_variables", "get_weights", "count_params", "inputs", "outputs", "input", "output"),
    *("input_shape", "output_shape", "get_config", "to_json", "save_weights"),
)
_HOW_TO_FREEZE = (
    "To freeze or unfreeze, set `trainable` on the Keras model or layer that you wrapped."
)

INSTEAD = {
    name: f"Write model.to_module().{name} for a Keras model with the trained weights."
    for name in _ON_MODULE
}
INSTEAD["layers"] += f" {_HOW_TO_FREEZE}"
INSTEAD["get_layer"] += f" {_HOW_TO_FREEZE}"
INSTEAD |= {
    "trainable": _HOW_TO_FREEZE,
    "set_weights": "Assign model.params, or compile the Keras model before it is wrapped.",
    "metrics_names": "They are the keys of what model.evaluate returns.",
}
