"""Arrow tables: Parquet files and Hugging Face datasets."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
lazy import datasets
lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from tl_probing.data.columns import find_column
from tl_probing.data.limits import require_readable_size

# Small, because the size limit is checked between batches.
_BATCH_ROWS = 64


def is_dataset(data: Any) -> bool:
    """Return whether `data` is a Hugging Face dataset, without the slow import of `datasets`."""
    return any(base.__module__.startswith("datasets.") for base in type(data).__mro__) and hasattr(data, "column_names")


def read_parquet(path: Path, required_columns: list[str]) -> pd.DataFrame:
    """Read the required columns, and every other column that is not nested, indexed by row."""
    try:
        with pq.ParquetFile(path) as file:
            schema = file.schema_arrow
            columns = _select_columns(schema, required_columns, file.metadata.num_rows)
            byte_count = sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
            require_readable_size("the uncompressed table", byte_count=byte_count)
            features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
            class_names = {name: feature["names"] for name, feature in features.items() if "names" in feature}
            batches = (pa.Table.from_batches([batch]) for batch in file.iter_batches(_BATCH_ROWS, columns=columns))
            return _convert_batches(batches, class_names)
    except pa.ArrowException as error:
        raise ValueError(f"the file is truncated or is not Parquet ({error}).") from None


def read_dataset(data: Any, required_columns: list[str]) -> pd.DataFrame:
    """Read a dataset, or the directory that its `save_to_disk` wrote, as `read_parquet` reads a file."""
    if isinstance(data, Path):
        if not any((data / name).is_file() for name in ("state.json", "dataset_dict.json")):
            raise ValueError("the path is a directory, but not a saved Hugging Face dataset.")
        data = datasets.load_from_disk(str(data.resolve()))
    if isinstance(data, dict):
        raise ValueError(f"it holds several splits ({', '.join(data)}). Pass one of them.")
    if not isinstance(data, datasets.Dataset):
        raise ValueError("a streamed dataset has no known length. Pass Dataset.from_list(list(dataset.take(n))).")
    columns = _select_columns(data.features.arrow_schema, required_columns, len(data))
    class_names = {name: kind.names for name, kind in data.features.items() if isinstance(kind, datasets.ClassLabel)}
    return _convert_batches(data.with_format("arrow").select_columns(columns).iter(_BATCH_ROWS), class_names)


def _select_columns(schema: Any, required_columns: list[str], row_count: int) -> list[str]:
    required = [find_column(name, schema.names) for name in required_columns]
    # Nested columns hold embeddings, images or audio, which can be far larger than the rest.
    columns = [
        field.name
        for field in schema
        if field.name in required or not pa.types.is_nested(getattr(field.type, "storage_type", field.type))
    ]
    require_readable_size("the table", row_count=row_count, cell_count=row_count * len(columns))
    return columns


def _convert_batches(batches: Iterable[Any], class_names: Mapping[str, list[str]]) -> pd.DataFrame:
    tables = []
    byte_count = 0
    for batch in map(_decode_dictionaries, batches):
        # Parquet stores a repeated value once, so its metadata does not bound the size in memory.
        byte_count += batch.nbytes
        require_readable_size("the uncompressed table", byte_count=byte_count)
        tables.append(batch)
    if not tables:
        return pd.DataFrame()
    table = pa.concat_tables(tables).combine_chunks()
    columns = {name: _convert_column(table[name], class_names.get(name)) for name in table.column_names}
    return pd.DataFrame(columns).rename_axis("row")


def _decode_dictionaries(batch: Any) -> Any:
    """Replace categorical columns by their values, since each batch would count its whole dictionary in `nbytes`."""
    for index, field in enumerate(batch.schema):
        if pa.types.is_dictionary(field.type):
            batch = batch.set_column(index, field.name, batch[index].cast(field.type.value_type))
    return batch


def _convert_column(column: Any, class_names: list[str] | None) -> pd.Series:
    if class_names is not None:
        # The code -1, which unlabeled test splits use, becomes a missing value.
        return column.to_pandas().map(dict(enumerate(class_names)))
    if pa.types.is_nested(column.type) or isinstance(column.type, pa.BaseExtensionType):
        return pd.Series(column.to_pylist(), dtype=object)
    return column.to_pandas(integer_object_nulls=True)
