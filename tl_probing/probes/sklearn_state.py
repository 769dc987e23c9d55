"""Converting scikit-learn's estimators to plain data and back, without pickle.

Only scikit-learn's classes are accepted, and no function, so loading runs no code that a file chooses.
"""

import importlib
from typing import Any

import numpy as np
from sklearn.tree._tree import NODE_DTYPE, TREE_LEAF, Tree


def encode_state(value: Any) -> Any:
    """Return `value` as scalars, numeric arrays, lists and `(tag, content)` pairs, or raise `TypeError`."""
    cls = type(value)
    if value is None or isinstance(value, bool | int | float | str | np.number | np.bool_):
        return value
    if cls is list:
        return list(map(encode_state, value))
    if cls is tuple:
        return "tuple", list(map(encode_state, value))
    if cls is dict:
        return "dict", [[encode_state(key), encode_state(item)] for key, item in value.items()]
    if cls is np.ndarray and value.dtype.kind in "biufU":
        return value
    if cls is np.ndarray and value.dtype == object:
        return "objects", [list(value.shape), list(map(encode_state, value.flat))]
    if cls is np.random.RandomState:
        return "random state", encode_state(value.get_state())
    if cls is Tree:
        _, arguments, state = value.__reduce__()
        nodes = {name: state["nodes"][name].copy() for name in NODE_DTYPE.names}
        return "tree", encode_state([arguments, state | {"nodes": nodes}])
    if _is_plain_sklearn_class(cls):
        return "object", [cls.__module__, cls.__qualname__, encode_state(value.__getstate__() or {})]
    raise TypeError(f"it contains a {cls.__module__}.{cls.__qualname__}")


def decode_state(node: Any) -> Any:
    """Invert `encode_state`."""
    if isinstance(node, list):
        return list(map(decode_state, node))
    if not isinstance(node, tuple):
        return node
    tag, content = node[0], decode_state(node[1])
    match tag:
        case "tuple":
            return tuple(content)
        case "dict":
            return dict(content)
        case "objects":
            shape, items = content
            return np.fromiter(items, dtype=object, count=len(items)).reshape(shape)
        case "random state":
            random_state = np.random.RandomState()
            random_state.set_state(content)
            return random_state
        case "tree":
            return _build_tree(*content)
        case "object":
            return _build_object(*content)
    raise ValueError(f"Unknown tag {tag!r} in a saved estimator.")


def _is_plain_sklearn_class(cls: Any) -> bool:
    """Return whether `cls` belongs to scikit-learn, and keeps all of its state in instance attributes."""
    return (
        isinstance(cls, type)
        and cls.__module__.startswith("sklearn.")
        and cls.__new__ is object.__new__
        and cls.__reduce__ is object.__reduce__
    )


def _build_object(module: str, name: str, state: dict[str, Any]) -> Any:
    cls: Any = getattr(importlib.import_module(module), name, None) if module.startswith("sklearn.") else None
    if not _is_plain_sklearn_class(cls):
        raise ValueError(f"A saved estimator names {module}.{name}, which is not a class of this scikit-learn release.")
    instance = object.__new__(cls)
    # An estimator's `__setstate__` warns if another release saved it.
    getattr(instance, "__setstate__", vars(instance).update)(state)
    return instance


def _build_tree(arguments: tuple[Any, ...], state: dict[str, Any]) -> Tree:
    nodes = np.zeros(state["node_count"], dtype=NODE_DTYPE)
    for name in NODE_DTYPE.names:
        nodes[name] = state["nodes"][name]
    # Prediction follows these indices without bounds checks.
    splits = np.flatnonzero(nodes["left_child"] != TREE_LEAF)
    children = np.stack([nodes["left_child"][splits], nodes["right_child"][splits]])
    features = nodes["feature"][splits]
    has_valid_children = len(nodes) and ((children > splits) & (children < len(nodes))).all()
    if not (has_valid_children and ((features >= 0) & (features < arguments[0])).all()):
        raise ValueError("A saved decision tree has a node or feature index that is out of range.")
    tree = Tree(*arguments)
    tree.__setstate__(state | {"nodes": nodes})
    return tree
