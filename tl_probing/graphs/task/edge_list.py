"""Graphs on the command line: `grid:4x4`, `ring:16`, or a file with one edge on each line."""

import re
from pathlib import Path
from unicodedata import normalize

import networkx as nx

from tl_probing.data.columns import normalize_name, normalize_text
from tl_probing.data.limits import MAX_GRAPH_NODES, require_within
from tl_probing.data.readers.column_types import EXCEL_ERRORS, FOLDED_MISSING, strip_zero_fraction
from tl_probing.data.readers.delimited import SEPARATORS, Records, detect_separator, parse_records
from tl_probing.data.readers.text_file import open_text
from tl_probing.graphs.task.structure import grid, ring

type Node = int | str

_HEADERS = (("source", "target"), ("from", "to"), ("src", "dst"), ("node1", "node2"), ("node 1", "node 2"))
# What networkx and spreadsheets write after the two nodes of an unweighted edge.
_UNIT_WEIGHT = re.compile(r"|\{\}|1(\.0+)?|\{'weight': 1(\.0+)?\}")
_NODE_NUMBER = re.compile(r"[0-9]{1,18}")


def read_graph(specification: str) -> tuple[str, nx.Graph]:
    """Return a short name and the graph for `grid:ROWSxCOLUMNS`, `ring:NODES` or the path of an edge list."""
    if match := re.fullmatch(r"grid:(\d+)x(\d+)", specification):
        row_count, column_count = map(int, match.groups())
        _require_node_limit(row_count * column_count, specification)
        return "grid", grid(row_count, column_count)
    if match := re.fullmatch(r"ring:(\d+)", specification):
        _require_node_limit(int(match[1]), specification)
        return "ring", ring(int(match[1]))
    if not (path := Path(specification).expanduser()).is_file():
        raise ValueError(f"{specification!r} is not grid:ROWSxCOLUMNS, ring:NODES or a file.")
    try:
        return path.stem, _read_edge_list(path)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _read_edge_list(path: Path) -> nx.Graph:
    lines = ["" if _is_comment(line) else line.strip(" \r\n") + "\n" for line in open_text(path)]
    # A comma is more often part of a name than a tab or a semicolon is.
    separators = (*sorted(SEPARATORS, key=lambda separator: separator == ","), " ")
    separator, sample = detect_separator(lines, separators, lambda cells: bool(_find_node_columns(cells)))
    if separator == " ":
        lines = [re.sub(r"\s#.*", "", line).replace("\t", " ") for line in lines]
    records = {
        line_number: [cell.strip() for cell in cells] for line_number, cells in parse_records(lines, separator).items()
    }
    if header_line := next(
        (line_number for line_number in sample if _find_node_columns(records.get(line_number, []))), None
    ):
        records = _select_columns(records, header_line, separator)

    edges = {line_number: _parse_edge(cells, line_number) for line_number, cells in records.items()}
    if not edges:
        raise ValueError("The file has no edges.")
    first_lines: dict[str, int] = {}
    for line_number, names in edges.items():
        for name in names:
            first_lines.setdefault(name, line_number)
    _require_node_limit(len(first_lines), "The graph")
    nodes = _parse_nodes(first_lines)
    return nx.from_edgelist((nodes[source], nodes[target]) for source, target in edges.values())


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith("#") and not line.lstrip().startswith(EXCEL_ERRORS)


def _find_node_columns(cells: list[str]) -> list[int]:
    """Return the indices of the two node columns if `cells` could be a header, and otherwise an empty list."""
    names = list(map(normalize_text, cells))
    return next(([names.index(name) for name in pair] for pair in _HEADERS if set(pair) <= set(names)), [])


def _select_columns(records: Records, header_line: int, separator: str) -> Records:
    """Return the nodes and weights below the header, or all `records` if the supposed header is an edge."""
    header = records[header_line]
    node_columns = _find_node_columns(header)
    rows = {line_number: cells for line_number, cells in records.items() if cells != header}
    node_names = {header[index] for index in node_columns}
    if not any(header[2:]) and any(node_names.intersection(cells) for cells in rows.values()):
        if header_line == min(records) and separator != " ":
            raise ValueError(
                f"Line {header_line} could be a header or an edge, because {header[:2]} also names a node. If it is a "
                "header, remove it. If it is an edge, move it below another edge."
            )
        return records
    columns = node_columns + [
        index for index, name in enumerate(header) if normalize_text(name) in ("weight", "weights")
    ]
    return {
        line_number: cells if any(cells[len(header) :]) else [cells[index] for index in columns if index < len(cells)]
        for line_number, cells in rows.items()
        if line_number > header_line
    }


def _parse_edge(cells: list[str], line_number: int) -> list[str]:
    names = [strip_zero_fraction(normalize("NFC", cell)) for cell in cells[:2]]
    has_two_nodes = len(names) == 2 and FOLDED_MISSING.isdisjoint(map(normalize_text, names))
    if not has_two_nodes or not _UNIT_WEIGHT.fullmatch(" ".join(cells[2:]).strip()):
        raise ValueError(
            f"Line {line_number} must be two nodes, got {cells[:5]}. Edge weights other than 1 are not supported, and "
            "a title or a comment starts with #."
        )
    for name in names:
        if name.startswith("#") or " # " in name:
            raise ValueError(
                f"Line {line_number}: {name!r} could be a node or contain a comment. Move the comment to a separate "
                "line, or rename the node."
            )
    return names


def _parse_nodes(first_lines: dict[str, int]) -> dict[str, Node]:
    """Map each name to its node. `first_lines` holds the first line number of each name."""
    nodes = {name: int(name) if _NODE_NUMBER.fullmatch(name) else name for name in first_lines}
    integer_count = sum(isinstance(node, int) for node in nodes.values())
    first_spellings: dict[str, str] = {}
    for name, node in nodes.items():
        if isinstance(node, str) and 2 * integer_count >= len(nodes):
            raise ValueError(
                f"Line {first_lines[name]} has the node {name!r} among nodes that are integers. "
                "A header reads 'source target', and a title starts with #."
            )
        if (first_spelling := first_spellings.setdefault(normalize_name(node), name)) != name:
            raise ValueError(
                f"Line {first_lines[name]} has {name!r}, which differs from {first_spelling!r} only in case or form. "
                "Use one spelling for one node, or rename one."
            )
    return nodes


def _require_node_limit(node_count: int, subject: str) -> None:
    require_within(node_count, MAX_GRAPH_NODES, subject, "nodes", "Each node needs a distinct single-token word.")
