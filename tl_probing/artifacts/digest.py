"""A hash of data that is equal in every process and run. Stores record it, so its values are part of the format."""

import hashlib
from collections.abc import Mapping, Sequence, Set
from functools import partial, singledispatch
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from tl_probing.artifacts.kinds import Encodable, get_uncached_attributes
from tl_probing.artifacts.schemas import SCHEMAS
from tl_probing.numerics.transfer import copy_to_host

_SCALAR_TYPES = {type(None), bool, int, float, str, bytes}
_INTEGER_DTYPE_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Provenance holds library versions, and has no effect on an object's output.
_PROVENANCE_KEYS = ("provenance", "provenance_")


def compute_digest(value: Any) -> str:
    """Hash `value` by content. Code is not hashed, so callers must compare functions by their outputs."""
    # Each entry keeps its object alive, so that its id is not reused.
    hash_by_id: dict[int, tuple[Any, str]] = {}

    def compute_hash(item: Any) -> str:
        if isinstance(item, np.generic):
            item = item.item()
        if type(item) in _SCALAR_TYPES:
            return repr(item)
        if id(item) not in hash_by_id:
            # The placeholder ends the recursion at a reference cycle.
            hash_by_id[id(item)] = (item, "itself")
            parts = get_digest_parts(item)
            hashes = list(map(repr if set(map(type, parts)) <= _SCALAR_TYPES else compute_hash, parts))
            if isinstance(item, Set):
                hashes.sort()
            hash_by_id[id(item)] = (item, hashlib.sha256(repr(hashes).encode()).hexdigest())
        return hash_by_id[id(item)][1]

    return compute_hash([value])


def compute_tensor_checksum(tensor: Tensor) -> str:
    checksum = hashlib.sha256(f"{tensor.dtype}{list(tensor.shape)}".encode())
    if tensor.numel():
        checksum.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return checksum.hexdigest()


@singledispatch
def get_digest_parts(item: Any) -> Sequence[Any]:
    """Return the values that represent `item` in a digest.

    Register every class of this package that reaches a store's signature and has no schema. The fallback on attribute
    names is for users' objects.
    """
    match item:
        case Tensor():
            return [compute_tensor_checksum(item)]
        case np.ndarray() if item.dtype.kind in "biuf":
            return [compute_tensor_checksum(torch.from_numpy(item.copy()))]
        case np.ndarray():
            return [str(item.shape), *item.ravel().tolist()]
        case pd.DataFrame() | pd.Series():
            # One column at a time, so that a long table is never copied whole.
            return [(name, compute_digest(column.to_numpy())) for name, column in pd.DataFrame(item).items()]
        case torch.nn.Module():
            return copy_to_host([compute_row_checksums(weight) for weight in item.parameters() if not weight.is_meta])
        case Encodable(saved_kind=str(kind)) if kind in SCHEMAS:
            return [kind, _list_fields(_get_non_default_fields(item, kind))]
        case Mapping():
            return list(item.items())
        case Sequence() | Set():
            return list(item)
        case MethodType():
            return [item.__self__]
        case partial():
            return [item.func, item.args, item.keywords]
        case FunctionType() | BuiltinFunctionType() | type() | ModuleType():
            return ["code"]
    if isinstance(item, Encodable) or getattr(item, "__dict__", None):
        return [_list_fields(get_uncached_attributes(item))]
    return [repr(item).partition(" at 0x")[0]]


def _get_non_default_fields(item: Encodable, kind: str) -> dict[str, Any]:
    """Omit added keys at their default values, so that adding a key to a schema changes no existing digest."""
    fields, _ = SCHEMAS[kind].split_attributes(kind, item._get_saved_attributes(), type(item))
    for key, default in SCHEMAS[kind].defaults.items():
        if (
            key in fields
            and type(fields[key]) is type(default)
            and compute_digest(fields[key]) == compute_digest(default)
        ):
            del fields[key]
    return fields


def _list_fields(fields: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [(key, fields[key]) for key in sorted(fields) if key not in _PROVENANCE_KEYS]


def compute_row_checksums(weight: Tensor) -> Tensor:
    """Sum each row's bit patterns. This covers every entry in one read, and is exact on any device."""
    bits = weight.detach().view(_INTEGER_DTYPE_BY_SIZE[weight.element_size()])
    return bits.sum(-1, dtype=bits.dtype) if bits.ndim > 1 else bits
