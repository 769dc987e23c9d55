"""Error messages in terms of command-line options.

The library's errors state a cause, then a remedy for Python callers. A command prints the cause unchanged, and
replaces the remedy with its command-line equivalent, or omits it if there is none.
"""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import typer

# Errors of these types describe bad input or a failed file operation. Any other type also prints its traceback.
EXPECTED_ERRORS = (ValueError, OSError)

_QUOTED_VALUE = r"""(?<!\w)(?:'[^']*'|"[^"]*")(?!\w)"""
_FIRST_SENTENCE = re.compile(rf"(?:{_QUOTED_VALUE}|.)*?(?:[.;](?=\s|$)|$)\s*", re.DOTALL)
# A clause ends at a full stop, at a semicolon, or before an alternative remedy; never inside a quoted value.
_CLAUSE = re.compile(rf"(?:{_QUOTED_VALUE}|.)+?(?:[.;](?=\s|$)|,(?= or )|$)\s*", re.DOTALL)
# Text after a colon may be a list of the user's column names.
_REMEDY_VERB = re.compile(
    r"^or |^[^:]*\b(pass|use|call|give|set|ask|make|name|attach|leave|raise|extract)\b", re.IGNORECASE
)
_PYTHON_SYNTAX = re.compile(
    r"(?<!\S)\(?([a-z][a-z0-9_]*=|(tlp|model|graph|torch)\.\w|[A-Z]\w+\.(fit|from_\w+)\b)"
    r"|(?<!\S)(?!hook_)[a-z]+(_[a-z]+)+(?![\w/]|\.\w)"
)
_COMMAND_REMEDIES = {
    r"\btruncate\b": "use --truncate",
    r"\bcontinuous=": "use --probe ridge",
    r"\bmissing=": "use --keep-labels",
    r"\bsheet=": "use --sheet",
    r"\btext=": "use --text",
    r"\blabels?=": "use --label",
    r"\bgroups?=": "use --group",
    r"\bdtype=": "use --dtype",
    r"\bmodel\.(set_use|run_with_cache)": "choose another --site",
    r"\bread_conllu\b": "give it the suffix .conllu",
    r"\bridge_sweep\b": "use --probe ridge",
    r"\bits chat_template": "choose a chat model with --model",
}
# Remedies that contain no Python syntax, but do not say which option to change.
_REPLACEMENTS = {"Use shorter walks.": "Reduce --length or --pair-length."}


def format_message(message: object) -> str:
    """Replace or omit each remedy in `message` that only a Python caller can follow."""
    text = str(message)
    for library_remedy, command_remedy in _REPLACEMENTS.items():
        text = text.replace(library_remedy, command_remedy)
    cause = _FIRST_SENTENCE.match(text)
    assert cause is not None
    formatted = [cause[0]]
    for clause in _CLAUSE.findall(text, cause.end()):
        unquoted = re.sub(_QUOTED_VALUE, "''", clause)
        if not (_REMEDY_VERB.search(unquoted) and _PYTHON_SYNTAX.search(unquoted)):
            _append_clause(formatted, clause)
        elif remedy := next((value for key, value in _COMMAND_REMEDIES.items() if re.search(key, unquoted)), None):
            if condition := re.match(r"(If [^,]*, |or )", clause):
                remedy = condition[0] + remedy
            _append_clause(formatted, remedy + (", " if clause.rstrip().endswith(",") else ". "), capitalize=True)
        else:
            formatted[-1] = re.sub(r"[,;]\s*$", ". ", formatted[-1])
    return "".join(formatted).rstrip()


@contextmanager
def attribute_errors(option: str, *parameters: str) -> Iterator[None]:
    """Name `option` in each `ValueError`: instead of the library's `parameters` if they occur, or else as a prefix."""
    try:
        yield
    except ValueError as error:
        message = str(error)
        for parameter in parameters:
            message = re.sub(rf"\b{parameter}\b", option, message)
        raise ValueError(message if option in message else f"{option}: {message}") from error


@contextmanager
def print_errors() -> Iterator[None]:
    """Print warnings and expected errors as single messages, and exit with status 1 after an error."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: typer.echo(f"Warning: {format_message(message)}", err=True)
        try:
            yield
        except EXPECTED_ERRORS as error:
            typer.echo(f"Error: {format_message(error)}", err=True)
            raise typer.Exit(1) from None


def _append_clause(clauses: list[str], clause: str, *, capitalize: bool = False) -> None:
    """Append `clause`, as a new sentence if it is an alternative to a remedy that was omitted."""
    if clauses[-1].rstrip().endswith(".") and (capitalize or clause.startswith("or ")):
        clause = clause.removeprefix("or ")
        clause = clause[0].upper() + clause[1:]
    clauses.append(clause)
