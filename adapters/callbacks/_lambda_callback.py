"""A callback made of functions."""

from collections.abc import Callable
from typing import Any

from adapters._core.errors import listing, suggestion
from adapters.callbacks._base import HOOKS, Callback

Hook = Callable[..., Any] | None


class LambdaCallback(Callback):
    """A callback whose hooks are the given functions.

    Args:
        on_epoch_begin: A function of `(epoch, logs)`.
        on_epoch_end: A function of `(epoch, logs)`.
        on_train_begin: A function of `(logs)`.
        on_train_end: A function of `(logs)`.
        on_train_batch_begin: A function of `(batch, logs)`.
        on_train_batch_end: A function of `(batch, logs)`.
        **hooks: Any other hook of `Callback`, by name.
    """

    def __init__(
        self,
        on_epoch_begin: Hook = None,
        on_epoch_end: Hook = None,
        on_train_begin: Hook = None,
        on_train_end: Hook = None,
        on_train_batch_begin: Hook = None,
        on_train_batch_end: Hook = None,
        **hooks: Hook,
    ) -> None:
        hooks |= {"on_epoch_begin": on_epoch_begin, "on_train_batch_begin": on_train_batch_begin}
        hooks |= {"on_epoch_end": on_epoch_end, "on_train_batch_end": on_train_batch_end}
        hooks |= {"on_train_begin": on_train_begin, "on_train_end": on_train_end}
        for name, function in hooks.items():
            if name not in HOOKS:
                raise TypeError(
                    f"LambdaCallback got {name!r}, which is not a hook.{suggestion(name, HOOKS)} "
                    f"The hooks are: {listing(HOOKS)}."
                )
            if callable(function):
                setattr(self, name, function)
            elif function is not None:
                raise TypeError(f"{name} must be a function, got {function!r}.")
