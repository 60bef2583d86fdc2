"""A prediction function as bytes that JAX alone can run."""

from collections.abc import Callable
from typing import Any

import jax
from jax.tree_util import DictKey, GetAttrKey

from adapters._core.errors import import_extra
from adapters._storage import files


def export(path: files.PathLike, predict: Callable[[Any], Any], x: Any) -> None:
    """Write `predict`, for any batch size, as the bytes that `jax.export.deserialize` reads.

    It is lowered for CPU, CUDA and TPU, or for as many of them as its operations allow. Custom
    pytree nodes among its inputs and outputs become plain dicts and tuples. One process may
    call this without the others.

    Args:
        path: The file.
        predict: A function of `x` that closes over its weights.
        x: The shapes of one batch. The items of a tuple become positional arguments.
    """
    import_extra("flatbuffers", "export", "Exporting a model")
    target = files.resolve(path)
    leaves, structure = jax.tree.flatten(x)
    positions = _plain(jax.tree.unflatten(structure, range(len(leaves))))
    positions = positions if type(x) is tuple else (positions,)

    def exported(*args: Any) -> Any:
        given = dict(zip(jax.tree.leaves(positions), jax.tree.leaves(args), strict=True))
        return _plain(predict(jax.tree.unflatten(structure, [given[i] for i in sorted(given)])))

    def shapes(batch: Any) -> Any:
        def one(index: int) -> jax.ShapeDtypeStruct:
            shape = leaves[index].shape
            shape = (batch, *shape[1:]) if shape and batch is not None else shape
            return jax.ShapeDtypeStruct(shape, leaves[index].dtype)

        return jax.tree.map(one, positions)

    function, symbolic = jax.jit(exported), shapes(jax.export.symbolic_shape("batch")[0])
    try:
        jax.eval_shape(function, *symbolic)
        # A reshape to a fixed size passes that trace, and would fail only on the server.
        rows = max((leaf.shape[0] for leaf in leaves if leaf.shape), default=0)
        jax.eval_shape(function, *shapes(rows + 1))
    except Exception as error:
        jax.eval_shape(function, *shapes(None))  # A fault at any batch size speaks for itself.
        raise ValueError(
            "Cannot export: the module does not work with a symbolic batch size. Write it "
            "without Python loops, branches or fixed sizes on axis 0, as in "
            f"x.reshape(x.shape[0], -1). It raised {type(error).__name__}: {error}"
        ) from error
    data = _lower(function, symbolic).serialize()
    with files.explained(target), files.staged(target) as new:
        new.write_bytes(data)
        files.commit(new, target)


def _lower(function: Any, args: Any) -> jax.export.Exported:
    here = jax.export.default_export_platform()
    for others in (("cpu", "cuda", "tpu"), ("cpu", "cuda"), ("cpu", "tpu"), ("cpu",), ()):
        try:
            return jax.export.export(function, platforms=sorted({here, *others}))(*args)
        except Exception as error:  # A missing lowering rule surfaces as several types.
            failure = error
    if "non-addressable" in str(failure):
        raise ValueError(
            "Cannot export weights that are split across processes. "
            "Save the model, then load and export it in a single process."
        ) from failure
    raise ValueError(
        "Cannot export: the module uses an operation that JAX cannot serialize, such as a Python "
        f"callback. Leave it out when not training. JAX raised: {failure}"
    ) from failure


def _plain(node: Any) -> Any:
    """The same tree, made only of nodes that every process knows."""
    if node is None or jax.tree_util.all_leaves([node]):
        return node
    children = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)[0]
    named = all(isinstance(key, DictKey | GetAttrKey) for (key,), _ in children)
    if isinstance(node, dict) or (children and named):
        return {jax.tree_util.keystr(key, simple=True): _plain(child) for key, child in children}
    items = [_plain(child) for _, child in children]
    return items if isinstance(node, list) else tuple(items)
