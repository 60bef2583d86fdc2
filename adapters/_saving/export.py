"""A prediction function as bytes that JAX alone can run."""

import bisect
import contextlib
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
from jax.tree_util import DictKey, GetAttrKey

from adapters._core.batch import Batch, count_rows, is_regular, label_input
from adapters._core.devices import is_first_process
from adapters._core.errors import import_extra
from adapters._core.paths import by_path
from adapters._core.trees import Preds, PyTree, Shapes, is_key
from adapters._data.source import LENGTH_OF
from adapters._runtime.engine import Engine
from adapters._runtime.model_checks import check_prediction
from adapters._runtime.output_axes import growing_axes
from adapters._saving import file_kinds, shards, stores
from adapters._sharding.placement import OnMesh
from adapters._step.state import TrainState
from adapters._step.steps import Steps

_CONFIG_LOCK = threading.Lock()  # JAX's public switches are those of the whole process.
_LONGEST = 2**17


def export(engine: Engine, path: stores.PathLike) -> None:
    """Write the prediction function, with the weights inside it."""
    engine = engine.snapshot()
    steps, placement = engine.steps, engine.placement
    with engine.state.locked() as state:
        state = state.replace(opt_state=None, loss_scale=None, remainders=None)
    if isinstance(placement, OnMesh):  # The exported function runs on one device.
        whole = jax.jit(lambda same: same, out_shardings=placement.replicated)
        state = jax.tree.map(lambda leaf: jax.device_put(leaf.addressable_data(0)), whole(state))
        steps = engine.steps_on(placement.on_one_device())
    state = jax.tree.map(lambda leaf: leaf if is_key(leaf) else shards.alias(leaf), state)
    state = state.replace(rng=jax.random.fold_in(state.rng, 0))  # As for predict's first batch.
    if engine.sample is None:
        raise RuntimeError(
            "The model has seen no inputs yet, or none since it was loaded. Call model.init(x)."
        )
    if engine.sample.x is None:
        raise RuntimeError("The model has trained without inputs. Show it some: model.init(x).")
    x = _served_inputs(steps, state, engine.sample.x)
    check_prediction(steps, state, Batch(x))
    if is_first_process():
        _write(path, lambda x: steps.predict(state, Batch(x))[0], x, _sequences(engine, x))


def _sequences(engine: Engine, x: Shapes) -> dict[int, int]:
    """By its place among the inputs, for each that holds sequences: the number of its length."""
    paths = by_path(x, "x")
    known = {p: engine.columns.get(LENGTH_OF.format(p), [None])[0] for p in paths}
    if engine.config.pad is not None and not any(known.values()):  # Its data had one length.
        known = {p: str(a.shape[1]) for p, a in paths.items() if a.ndim > 1}
    names = list(dict.fromkeys(filter(None, known.values())))
    return {place: names.index(name) for place, p in enumerate(paths) if (name := known.get(p))}


def _served_inputs(steps: Steps, state: TrainState, x: Shapes) -> Shapes:
    """Leave out labels that only the module's own loss reads. A decoder also needs them."""
    name = label_input(steps.adapter.input_signature())
    if steps.adapter._info().ignore_label is not None and isinstance(x, dict) and name in x:
        with contextlib.suppress(ValueError, TypeError, AttributeError):
            others = {key: part for key, part in x.items() if key != name}
            jax.eval_shape(steps.predict, state, Batch(others))
            return others
    return x


def _write(
    path: stores.PathLike, predict: Callable[[PyTree], Preds], x: Shapes, sequences: dict[int, int]
) -> None:
    """Write `predict`, for any rows and lengths, as the bytes that `jax.export.deserialize` reads.

    Custom pytree nodes among its inputs and outputs become plain dicts and tuples, and the items
    of a tuple `x` become positional arguments. Inputs that differ in length keep their shapes.
    """
    import_extra("flatbuffers", "export", "Exporting a model")
    target = stores.resolve(path)
    leaves, structure = jax.tree.flatten(x)
    positions = _plain(jax.tree.unflatten(structure, range(len(leaves))))
    positions = positions if type(x) is tuple else (positions,)

    def exported(*args: PyTree) -> Preds:
        given = dict(zip(jax.tree.leaves(positions), jax.tree.leaves(args), strict=True))
        return _plain(predict(jax.tree.unflatten(structure, [given[i] for i in sorted(given)])))

    def shapes(
        size: Any, growing: Collection[tuple[int, int]], lengths: Mapping[int, Any] = {}
    ) -> Shapes:
        def one(index: int) -> jax.ShapeDtypeStruct:
            sizes = enumerate(leaves[index].shape)
            shape = [size if (index, axis) in growing else own for axis, own in sizes]
            if sequences.get(index) in lengths:
                shape[1] = lengths[sequences[index]]
            return jax.ShapeDtypeStruct(shape, leaves[index].dtype)

        return jax.tree.map(one, positions)

    function, [size], errors = jax.jit(exported), jax.export.symbolic_shape("batch"), []
    for growing in growing_axes([leaf.shape for leaf in leaves]) if is_regular(x) else [set()]:
        try:
            jax.eval_shape(function, *(symbolic := shapes(size, growing)))
            # A reshape to a fixed size passes that trace, and would fail only on the server.
            jax.eval_shape(function, *shapes(count_rows(Batch(x)) + 1, growing))
            break
        except Exception as error:
            errors.append(error)
    else:
        jax.eval_shape(function, *shapes(None, ()))  # A fault at any batch size speaks for itself.
        raise ValueError(
            "Cannot export: the module does not work with a symbolic batch size. Write it "
            "without Python loops, branches or fixed sizes on axis 0, as in "
            f"x.reshape(x.shape[0], -1). It raised {type(errors[0]).__name__}: {errors[0]}"
        ) from errors[0]
    if sequences:
        known = {number: leaves[place].shape[1] for place, number in sequences.items()}
        symbolic = _of_any_length(function, lambda rows, own: shapes(rows, growing, own), known)
    with _without_source_locations():
        data = _lower(function, symbolic).serialize()
    file_kinds.check_export(path)
    stores.write_file(target, data)


def _of_any_length(
    function: Callable[..., Any], shapes: Callable[[Any, Any], Shapes], known: dict[int, int]
) -> Shapes:
    """Symbolic `shapes(rows, lengths)`, within the module's limits. It takes the `known` ones."""

    def failure(rows: Any, lengths: dict[int, Any]) -> Exception | None:
        try:
            jax.eval_shape(function, *shapes(rows, lengths))
        except Exception as error:
            return error
        return None

    def limits(number: int) -> Iterator[str]:
        """A slice of a table of positions has a known shape only up to the table's length."""

        def fails(length: int) -> bool:
            return failure(2, {number: length}) is not None

        if fails(_LONGEST):
            first = bisect.bisect(range(_LONGEST), False, lo=known[number], key=fails)
            yield f"length{number} <= {first - 1}"
        if fails(1):
            least = bisect.bisect(range(known[number]), False, lo=1, key=lambda n: not fails(n))
            yield f"length{number} >= {least}"

    names = ", ".join(["batch", *(f"length{number}" for number in known)])
    for find in (lambda number: (), limits):
        constraints = [limit for number in known for limit in find(number)]
        rows, *lengths = jax.export.symbolic_shape(names, constraints=constraints)
        if (error := failure(rows, own := dict(zip(known, lengths, strict=True)))) is None:
            return shapes(rows, own)
    raise ValueError(
        "Cannot export: the module does not work with a symbolic length. Write it without Python "
        "loops or branches on that axis. To export it for one length, load its weights into a "
        f"Model without pad=, and call init(x). It raised {type(error).__name__}: {error}"
    ) from error


@contextlib.contextmanager
def _without_source_locations() -> Iterator[None]:
    """JAX would give each operation its traceback, with the paths of this machine."""
    wanted = {
        "jax_include_full_tracebacks_in_locations": True,
        "jax_traceback_in_locations_limit": 0,
    }
    with _CONFIG_LOCK, contextlib.ExitStack() as stack:
        for name, value in wanted.items():
            stack.callback(jax.config.update, name, getattr(jax.config, name))
            jax.config.update(name, value)
        yield


def _lower(function: jax.stages.Wrapped, args: Shapes) -> jax.export.Exported:
    """For CPU, CUDA and TPU, or for as many of them as JAX has rules for the operations."""
    here = jax.export.default_export_platform()
    for others in (("cpu", "cuda", "tpu"), ("cpu", "cuda"), ("cpu", "tpu"), ("cpu",), ()):
        try:
            return jax.export.export(function, platforms=sorted({here, *others}))(*args)
        except (RuntimeError, ValueError) as error:  # How JAX says that a rule is missing.
            failure = error
    raise ValueError(
        "Cannot export: the module uses an operation that JAX cannot serialize, such as a Python "
        f"callback. Leave it out when not training. JAX raised: {failure}"
    ) from failure


def _plain(node: PyTree) -> PyTree:
    """The same tree, made only of nodes that every process knows."""
    if node is None or jax.tree_util.all_leaves([node]):
        return node
    children = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)[0]
    named = all(isinstance(key, DictKey | GetAttrKey) for (key,), _ in children)
    if isinstance(node, dict) or (children and named):
        return {jax.tree_util.keystr(key, simple=True): _plain(child) for key, child in children}
    items = [_plain(child) for _, child in children]
    return items if isinstance(node, list) else tuple(items)
