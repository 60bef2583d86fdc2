"""A batch, and how its `x` becomes the arguments of a module."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self

import jax

from adapters._core.call_config import may_take_labels
from adapters._core.errors import listing, noted, suggestion
from adapters._core.trees import PyTree

Names = str | tuple[str, ...] | None

LABEL_KEYS = ("labels", "label")
_P = inspect.Parameter


class Keys(NamedTuple):
    """Which keys or columns are the labels, and which the weights."""

    y: Names = None
    sample_weight: Names = None

    def names(self) -> list[str]:
        return [name for part in self for name in ([part] if isinstance(part, str) else part or ())]


@jax.tree_util.register_pytree_with_keys_class
class Rest(dict[str, Any]):
    """The inputs in a batch's dict, once the keys `taken` have become the labels and weights."""

    def __init__(self, items: Any = (), taken: Keys | None = None) -> None:
        super().__init__(items)
        self.taken = taken or Keys()

    def whole(self, y: PyTree, sample_weight: PyTree) -> dict[str, Any]:
        """The original dict, with the labels and weights put back."""
        parts = dict(self)
        for names, part in zip(self.taken, (y, sample_weight), strict=True):
            if names and part is not None:
                parts |= {names: part} if isinstance(names, str) else part
        return parts

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, PyTree]], tuple[Any, ...]]:
        names = tuple(sorted(self))
        return [(jax.tree_util.DictKey(name), self[name]) for name in names], (names, self.taken)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], parts: Iterable[PyTree]) -> Self:
        return cls(zip(static[0], parts, strict=True), static[1])


class Batch(NamedTuple):
    """The rows of one step.

    Args:
        x: The inputs: an array, or a tuple, dict or other pytree of arrays.
        y: The labels, if any.
        sample_weight: Weights per row or per element, if any.
    """

    x: Any
    y: Any = None
    sample_weight: PyTree = None


class PerMemberBatch(Batch):
    """Several batches, one for each of a stack of models, laid end to end."""


def as_batch(value: Any) -> Batch:
    """Read `x`, `(x,)`, `(x, y)` or `(x, y, sample_weight)` as a batch."""
    if isinstance(value, Batch):
        return value
    if not isinstance(value, tuple | list) or _is_one_input(value):
        return Batch(value)
    if not 1 <= len(value) <= 3:
        raise ValueError(
            f"A batch is x, (x, y) or (x, y, sample_weight), but this one has {len(value)} parts. "
            "Group several inputs in a tuple of their own: ((x1, x2), y)."
        )
    return Batch(*value)


def as_given(batch: Batch) -> Any:
    """The inverse of `as_batch`, and of taking the labels out of a dict."""
    x, y, weights = batch
    if isinstance(x, Rest):
        return x.whole(y, weights)
    return x if y is None and weights is None else (x, y) if weights is None else (x, y, weights)


def _is_one_input(value: tuple[Any, ...] | list[Any]) -> bool:
    """Whether a named tuple is a graph or the like, and cannot be `(x, y, sample_weight)`."""
    if not hasattr(value, "_fields"):
        return False
    flat = all(hasattr(part, "shape") or part is None for part in value)
    return len(value) > 3 or (flat and len(value) == 3 and not is_regular(value))


def count_rows(batch: Batch, axis: int = 0) -> int:
    """The length of the labels, else of the weights, else of the first input; 1 for scalars."""
    leaves = jax.tree.leaves((batch.y, batch.sample_weight, batch.x))
    return next((a.shape[axis] for a in leaves if len(getattr(a, "shape", ())) > axis), 1)


def is_regular(tree: PyTree, axis: int = 0) -> bool:
    """Whether all arrays have the same rows, so that they can be cut and joined by row."""
    lengths = {getattr(leaf, "shape", ())[axis : axis + 1] for leaf in jax.tree.leaves(tree)}
    return len(lengths) <= 1 and () not in lengths


def input_names(signature: inspect.Signature | None) -> tuple[list[str], list[str]]:
    """The names of a module's inputs, and those among them that have no default."""
    parameters = signature.parameters.values() if signature else ()
    named = [p for p in parameters if p.kind not in (_P.VAR_POSITIONAL, _P.VAR_KEYWORD)]
    return [p.name for p in named], [p.name for p in named if p.default is p.empty]


def call_with(
    f: Callable[..., Any], signature: inspect.Signature | None, x: Any, y: PyTree = None
) -> Any:
    """Call `f` on `x`: a tuple by position, a dict by name or whole, anything else whole.

    An input that asks for the labels, and that `x` does not fill, gets `y`.
    """
    asking = label_input(signature)
    if signature is None or asking is None or (isinstance(x, Mapping) and asking in x):
        return _call_on(f, signature, x)
    others = [p for name, p in signature.parameters.items() if name != asking]
    whole = isinstance(x, list) and len(x) >= len(input_names(signature)[1]) > 1
    inputs = signature if whole else signature.replace(parameters=others)
    return _call_on(with_labels(f, signature, y), inputs, x)


def label_input(signature: inspect.Signature | None) -> str | None:
    """The name of the input that asks for the labels, if there is one."""
    names = input_names(signature)[0]
    return next((n for n in names if signature and may_take_labels(signature.parameters[n])), None)


def with_labels(
    f: Callable[..., Any], signature: inspect.Signature | None, y: PyTree
) -> Callable[..., Any]:
    """Wrap `f` so that its input for the labels gets `y`, unless the caller fills that input."""
    if signature is None or (name := label_input(signature)) is None:
        return f
    (names, required), parameter = input_names(signature), signature.parameters[name]
    place = names.index(name)
    note = (
        f"The module takes the labels as {name!r}, and got None, since this call has none. "
        "Pass that input as a part of x, or predict with another method=."
    )

    def call(*args: PyTree, **kwargs: PyTree) -> Any:
        needed = sum(other not in kwargs for other in required)
        if name in kwargs or (len(args) > place and len(args) >= needed):
            return f(*args, **kwargs)
        with noted(note, TypeError, AttributeError, ValueError, when=y is None):
            if len(args) > place and parameter.kind is not _P.KEYWORD_ONLY:
                return f(*args[:place], y, *args[place:], **kwargs)
            return f(*args, **kwargs, **{name: y})

    return call


def _call_on(f: Callable[..., Any], signature: inspect.Signature | None, x: Any) -> Any:
    if type(x) is tuple:
        note = (
            f"x is a tuple, so its {len(x)} parts were passed as inputs. "
            "If one of them is the labels, pass it apart: fit(x, y)."
        )
        with noted(note, TypeError, when=len(x) > len(input_names(signature)[0])):
            return f(*x)
    if not isinstance(x, list | Mapping):
        return f(x)
    signature = inspect.signature(f) if signature is None else signature
    if isinstance(x, Mapping):
        return _call_on_dict(f, signature, x)
    if len(input_names(signature)[1]) > 1:
        return f(*x)
    note = (
        f"The module got x as one list of {len(x)} inputs. If those are parts of one array or "
        "table, join them first, as with np.concatenate or pd.concat."
    )
    with noted(note, TypeError, AttributeError):
        return f(x)


def _call_on_dict(f: Callable[..., Any], signature: inspect.Signature, x: Mapping[str, Any]) -> Any:
    names, required = input_names(signature)
    kinds = {p.kind for p in signature.parameters.values()}
    # f(*args, **kwargs) is a container such as Sequential, which wants one positional input.
    takes_any = _P.VAR_KEYWORD in kinds and (names or _P.VAR_POSITIONAL not in kinds)
    unknown = [key for key in x if key not in names]
    if not unknown or (takes_any and set(required) <= x.keys()):
        return f(**x)
    inputs = {key: value for key, value in x.items() if key in names or key not in LABEL_KEYS}
    strays = [key for key in unknown if key in inputs]
    complaint = (
        f"x has the key {(strays or unknown)[0]!r}, which matches no input of the module."
        f"{suggestion((strays or unknown)[0], names)} Its inputs are: {listing(names)}. "
        "Rename or remove that key, or name it as y= or sample_weight=."
    )
    if len(required) > 1 or (len(names) > 1 and len(unknown) < len(x)):
        if strays:
            raise ValueError(complaint)
        return f(**inputs)
    # A dict with labels and one other array needs its keys only to tell those two apart.
    is_lone = len(inputs) == 1 and (isinstance(x, Rest) or len(inputs) < len(x))
    whole = dict(x) if isinstance(x, Rest) else x
    try:
        return _strictly(f, whole) if is_lone else f(whole)
    except (TypeError, AttributeError, ValueError, LookupError, DeprecationWarning) as error:
        if is_lone:
            return f(*inputs.values())
        if isinstance(error, ValueError | KeyError | DeprecationWarning):
            raise
        raise ValueError(f"{complaint} Passed whole, the dict gave: {error}") from error


def _strictly(f: Callable[..., Any], x: Mapping[str, Any]) -> Any:
    """`f(x)`, with an error where JAX only warns that it was given a dict for an array."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".* requires ndarray .*dict", DeprecationWarning)
        return f(x)
