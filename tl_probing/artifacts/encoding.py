"""Converting an object to JSON, tensors and tables, and back. Nothing is pickled."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from tl_probing.artifacts.kinds import KINDS, Encodable
from tl_probing.artifacts.schemas import SCHEMAS
from tl_probing.artifacts.shard import Shard
from tl_probing.artifacts.tables import join_table, split_table
from tl_probing.artifacts.torch_modules import join_module, split_module

# A list of these types needs no conversion. A float does if it is not finite.
_JSON_TYPES = frozenset({str, int, bool, type(None)})


@dataclass
class Attachments:
    """The values that an object's JSON refers to by name."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    shards: dict[str, Shard] = field(default_factory=dict)


def encode(value: Any, attachments: Attachments, name: str = "") -> Any:
    """Return the JSON form of `value`, adding its tensors, tables and shards to `attachments`."""

    def encode_child(item: Any, key: object) -> Any:
        return encode(item, attachments, f"{name}/{key}" if name else str(key))

    def encode_fields(fields: dict[str, Any]) -> dict[str, Any]:
        return {key: encode_child(item, key) for key, item in fields.items()}

    if value is pd.NA:
        return {"type": "missing"}
    if isinstance(value, np.generic) and value.dtype.kind not in "mM":
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"type": "float", "value": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        if _JSON_TYPES.issuperset(map(type, value)):
            return list(value)
        return [encode_child(item, index) for index, item in enumerate(value)]
    if isinstance(value, tuple):
        return {"type": "tuple", "items": encode_child(list(value), "items")}
    if isinstance(value, dict):
        items = [[encode_child(key, "key"), encode_child(item, key)] for key, item in value.items()]
        return {"type": "dict", "items": items}
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        return {"type": "float array", "tensor": encode(torch.from_numpy(value.copy()), attachments, name)}
    if isinstance(value, np.ndarray):
        entries = (value.astype(np.int64) if value.dtype.kind in "mM" else value).ravel().tolist()
        items = encode_child(entries, "items")
        return {"type": "array", "dtype": value.dtype.str, "shape": list(value.shape), "items": items}
    if isinstance(value, Tensor):
        return _encode_tensor(value, attachments.tensors, name)
    if isinstance(value, pd.DataFrame):
        file = f"table-{len(attachments.tables)}.parquet"
        attachments.tables[file], metadata = split_table(value)
        return {"type": "table", "file": file, **encode_fields(metadata)}
    if isinstance(value, Shard):
        file = value.file.name
        if file in attachments.shards:
            file = f"{len(attachments.shards)}-{file}"
        attachments.shards[file] = value
        return {"type": "shard", "file": file}
    if isinstance(value, Encodable) and (kind := value.saved_kind):
        if kind not in SCHEMAS:
            return {"type": "object", "kind": kind, "fields": encode_fields(value._get_saved_attributes())}
        fields, extras = SCHEMAS[kind].split_attributes(kind, value._get_saved_attributes(), type(value))
        header = {"type": "object", "kind": kind, "schema_version": SCHEMAS[kind].version}
        return header | {"fields": encode_fields(fields), "extras": encode_fields(extras)}
    if isinstance(value, nn.Module) and not isinstance(value, Encodable):
        return {"type": "module", "state": encode_fields(split_module(value, name))}
    hint = ' Give the class a kind: `class Mine(Edit, kind="mine")`.' if isinstance(value, Encodable) else ""
    raise TypeError(f"Cannot save {name or 'this object'}, of type {type(value).__name__}.{hint}")


def decode(node: Any, attachments: Attachments) -> Any:
    """Return the value whose JSON form is `node`."""

    def decode_fields(fields: dict[str, Any]) -> dict[str, Any]:
        return {key: decode(item, attachments) for key, item in fields.items()}

    if isinstance(node, list):
        if _JSON_TYPES.issuperset(map(type, node)):
            return node
        return [decode(item, attachments) for item in node]
    if not isinstance(node, dict):
        return node
    match node["type"]:
        case "float":
            return float(node["value"])
        case "missing":
            return pd.NA
        case "tuple":
            return tuple(decode(node["items"], attachments))
        case "dict":
            return dict(decode(node["items"], attachments))
        case "array":
            items = decode(node["items"], attachments)
            return np.fromiter(items, dtype=node["dtype"], count=len(items)).reshape(node["shape"])
        case "float array":
            return decode(node["tensor"], attachments).numpy()
        case "tensor":
            return attachments.tensors[node["name"]]
        case "parameter":
            tensor = attachments.tensors[node["name"]]
            if not isinstance(tensor, nn.Parameter):
                attachments.tensors[node["name"]] = nn.Parameter(tensor, node["requires_grad"])
            return attachments.tensors[node["name"]]
        case "table":
            metadata = decode_fields({key: node[key] for key in ("names", "objects", "categories")})
            return join_table(attachments.tables[node["file"]], **metadata)
        case "shard":
            return attachments.shards[node["file"]]
        case "module":
            return join_module(decode_fields(node["state"]))
        case "object":
            kind = node["kind"]
            if kind not in KINDS:
                raise ValueError(f"Unknown kind {kind!r}: import the module that defines it first.")
            attributes = decode_fields(node["fields"])
            if kind in SCHEMAS:
                attributes = SCHEMAS[kind].restore_attributes(kind, attributes, node.get("schema_version"))
            instance = object.__new__(KINDS[kind])
            vars(instance).update(decode_fields(node.get("extras", {})) | attributes)
            instance._finish_loading()
            return instance
    raise ValueError(f"Unknown type {node['type']!r} in a saved object.")


def _encode_tensor(tensor: Tensor, tensors: dict[str, Tensor], name: str) -> dict[str, Any]:
    key = name if name not in tensors else f"{name}#{len(tensors)}"
    if not isinstance(tensor, nn.Parameter):
        tensors[key] = tensor
        return {"type": "tensor", "name": key}
    # Tied parameters are saved once, so that they are still tied after loading.
    key = next((saved_key for saved_key, saved in tensors.items() if saved is tensor), key)
    tensors[key] = tensor
    return {"type": "parameter", "name": key, "requires_grad": tensor.requires_grad}


def collect_tensors(value: Any) -> list[Tensor]:
    """Return every tensor and floating-point array that `value` holds."""
    attachments = Attachments()
    encode(value, attachments)
    return list(attachments.tensors.values())
