"""Serializing a value as a message for another process of the same run. Nothing is pickled."""

import io
import json
import sys
from dataclasses import is_dataclass
from typing import Any, cast

import numpy as np
import pandas as pd
import safetensors.torch
import torch
from torch import Tensor

from tl_probing.artifacts.encoding import Attachments, decode, encode
from tl_probing.artifacts.files import copy_shared_tensors
from tl_probing.artifacts.kinds import Encodable, get_uncached_attributes

_PACKAGE_PREFIX = f"{__name__.partition('.')[0]}."
# The key that marks a dict as a dataclass, a named tuple or a NumPy scalar.
_TYPE_KEY = "<type>"


def serialize_message(value: Any) -> bytes:
    """Serialize anything that can be saved, except shards, and this package's dataclasses and named tuples.

    Raises:
        TypeError: If `value` holds anything else.
    """
    attachments = Attachments()
    header = {"value": encode(_flatten_records(value), attachments, "value")}
    header["on_accelerator"] = [name for name, tensor in attachments.tensors.items() if not tensor.is_cpu]
    header["tables"] = list(attachments.tables)
    files = {name: table.to_parquet() for name, table in attachments.tables.items()}
    files["header"] = json.dumps(header).encode()
    buffers = {name: wrap_bytes(content) for name, content in files.items()}
    return safetensors.torch.save(copy_shared_tensors(attachments.tensors | buffers))


def deserialize_message(message: bytes, device: str | torch.device = "cpu") -> Any:
    """Rebuild the value of `message`. The tensors that the sender had on an accelerator go to `device`."""
    tensors = safetensors.torch.load(message)
    header = json.loads(unwrap_bytes(tensors["header"]))
    tensors |= {name: tensors[name].to(device) for name in header["on_accelerator"]}
    tables = {name: pd.read_parquet(io.BytesIO(unwrap_bytes(tensors[name]))) for name in header["tables"]}
    return _restore_records(decode(header["value"], Attachments(tensors, tables)))


def wrap_bytes(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def unwrap_bytes(buffer: Tensor) -> bytes:
    return buffer.numpy().tobytes()


def _flatten_records(value: Any) -> Any:
    """Replace the objects whose types the file format would lose or reject by tagged dicts."""
    cls = type(value)
    if cls in (list, tuple):
        return cls(map(_flatten_records, value))
    if cls is dict:
        return {key: _flatten_records(item) for key, item in value.items()}
    if isinstance(value, np.number | np.bool_):
        return {_TYPE_KEY: None, "array": np.asarray(value)}
    if isinstance(value, tuple) or (is_dataclass(value) and not isinstance(value, Encodable)):
        name = (cls.__module__, cls.__qualname__)
        if _find_record_class(*name) is not cls:
            raise TypeError(f"Cannot send an object of type {cls.__qualname__} to another process.")
        fields = cast(Any, value)._asdict() if isinstance(value, tuple) else get_uncached_attributes(value)
        return {_TYPE_KEY: name, "fields": _flatten_records(fields)}
    return value


def _restore_records(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_restore_records, value))
    if type(value) is not dict:
        return value
    if _TYPE_KEY not in value:
        return {key: _restore_records(item) for key, item in value.items()}
    if value[_TYPE_KEY] is None:
        return value["array"][()]
    cls = _find_record_class(*value[_TYPE_KEY])
    fields = _restore_records(value["fields"])
    if issubclass(cls, tuple):
        return cls(**fields)
    record = object.__new__(cls)
    vars(record).update(fields)
    return record


def _find_record_class(module: str, name: str) -> Any:
    """Return a top-level class of this package, or None. A message never causes an import."""
    return vars(sys.modules[module]).get(name) if module.startswith(_PACKAGE_PREFIX) else None
