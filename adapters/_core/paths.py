"""Names for the leaves of a pytree, and the globs that select them."""

import fnmatch
import inspect
import itertools
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax

from adapters._core.errors import listing, suggestion

PyTree: TypeAlias = Any
"""Any nesting of arrays, which no static type can spell."""

MAX_NESTING = 200
_CONTAINERS = (list, tuple, Mapping)


def join(*parts: Any) -> str:
    """Join the parts of a path, leaving out empty ones."""
    return "/".join(text for text in map(str, parts) if text)


def snake_case(name: str) -> str:
    """`MeanSquaredError` gives `mean_squared_error`; `MLPBlock` gives `mlp_block`."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def unused_name(name: str, taken: Container[str], separator: str = "_") -> str:
    """The first of `name`, `name_1`, `name_2`, ... that is not taken."""
    candidate, count = name, 0
    while candidate in taken:
        count += 1
        candidate = f"{name}{separator}{count}"
    return candidate


def names_of(keys: jax.tree_util.KeyPath) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def by_path(tree: PyTree, prefix: str = "") -> dict[str, Any]:
    """The leaves of `tree`, in pytree order, keyed by path."""
    leaves: dict[str, Any] = {}
    for keys, leaf in jax.tree.flatten_with_path(tree)[0]:
        path = join(prefix, jax.tree_util.keystr(keys, simple=True, separator="/"))
        # {"a/b": x, "a": {"b": y}} spells one path twice, and both leaves must survive.
        leaves[unused_name(path, leaves, "#")] = leaf
    return leaves


def map_by_path(f: Callable[[str, Any], Any], tree: PyTree, prefix: str = "") -> PyTree:
    """Replace each leaf of `tree` with `f(path, leaf)`."""
    leaves = [f(path, leaf) for path, leaf in by_path(tree, prefix).items()]
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def replace_by_path(tree: PyTree, leaves: Mapping[str, Any], prefix: str = "") -> PyTree:
    return map_by_path(leaves.get, tree, prefix)


def parts_of(obj: object) -> list[tuple[Any, Any]]:
    """The items of a container or the attributes of another object, pytree or not, by name."""
    if isinstance(obj, Mapping):
        return list(obj.items())
    if isinstance(obj, list | tuple | set):
        return list(enumerate(obj))
    members = (member for cls in type(obj).__mro__ for member in vars(cls).items())
    slots = [n for n, m in members if inspect.ismemberdescriptor(m) and not n.startswith("__")]
    return [*getattr(obj, "__dict__", {}).items(), *((s, getattr(obj, s, None)) for s in slots)]


def require_shallow(**trees: Any) -> None:
    """Raise if dicts, lists and tuples nest too deep to be walked by recursion, or in a cycle."""
    for name, tree in trees.items():
        level, depth = [tree], 0
        while nodes := {id(node): node for node in level if isinstance(node, _CONTAINERS)}:
            if (depth := depth + 1) > MAX_NESTING:
                raise ValueError(
                    f"{name} nests more than {MAX_NESTING} levels deep, or holds itself. Pass "
                    "arrays in flatter dicts, lists or tuples."
                )
            # A long list holds rows or layers, which are alike.
            parts = (n.values() if isinstance(n, Mapping) else n[:16] for n in nodes.values())
            level = list(itertools.chain.from_iterable(parts))


def matches(pattern: str, path: str) -> bool:
    """Whether a glob names this path or a layer above it. `*` also crosses `/`."""
    pattern = pattern.rstrip("/")
    return path == pattern or any(fnmatch.fnmatchcase(path, p) for p in (pattern, pattern + "/*"))


def globs(argument: str, given: Any) -> tuple[str, ...]:
    """The patterns of an argument that takes one or several."""
    several = isinstance(given, Iterable) and not isinstance(given, str)
    patterns = tuple(given) if several else (given,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"{argument} takes a glob such as 'encoder/*', or a list, got {given!r}.")
    return patterns


def above(path: str) -> Iterator[str]:
    """The paths of the layers that hold this one, from the nearest to the whole module's."""
    while path:
        yield (path := path.rpartition("/")[0])


def all_nearby(flags: Mapping[str, bool]) -> Callable[[str], bool]:
    """A function that tells whether all the paths under a layer are flagged.

    A layer that has no paths gets the answer for the nearest layer above it that has some.
    """
    by_layer: dict[str, bool] = {}
    for path, on in flags.items():
        by_layer |= {layer: on and by_layer.get(layer, True) for layer in above(path)}
    return lambda layer: next((by_layer[p] for p in (layer, *above(layer)) if p in by_layer), False)


def first_matches(argument: str, patterns: Sequence[str], paths: Sequence[str]) -> dict[str, str]:
    """Give each path its first matching pattern. A pattern that gets no path is an error."""
    owners: dict[str, str] = {}
    for pattern in patterns:
        found = require_match(argument, pattern, paths)
        if all(path in owners for path in found):
            raise ValueError(
                f"{argument} pattern {pattern!r} has no effect: earlier patterns take all of "
                f"{listing(found)}. The first match wins, so put narrow patterns first."
            )
        owners = dict.fromkeys(found, pattern) | owners
    return owners


def glob_suggestion(pattern: str, paths: Sequence[str]) -> str:
    """Suggest a glob that would match: one for a layer at any depth, or a path spelled alike."""
    if any(matches(deeper := f"*/{pattern}", path) for path in paths):
        return f" Did you mean {listing([deeper])}?"
    return suggestion(pattern, paths)


def require_match(argument: str, pattern: str, paths: Sequence[str]) -> list[str]:
    """The paths that a glob selects, of which there must be at least one."""
    found = [path for path in paths if matches(pattern, path)]
    if not found:
        raise ValueError(
            f"{argument} pattern {pattern!r} matches nothing.{glob_suggestion(pattern, paths)} "
            f"The paths are: {listing(paths)}."
        )
    return found
