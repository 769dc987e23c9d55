"""Every public callable documents all of its parameters and its result. Ruff checks only sections that exist."""

import inspect
import re
from annotationlib import Format

import pytest

import tl_probing as tlp


def list_public_callables():
    callables = {}
    for package in (tlp, tlp.graphs):
        for name in package.__all__:
            value = getattr(package, name)
            if callable(value):
                callables[f"{value.__module__}.{name}"] = value
            for member_name in dir(value) if inspect.isclass(value) else ():
                member = getattr(value, member_name)
                is_ours = inspect.isroutine(member) and str(getattr(member, "__module__", "")).startswith("tl_probing")
                if is_ours and callable(member) and not member_name.startswith("_"):
                    callables[f"{member.__module__}.{member.__qualname__}"] = getattr(member, "__func__", member), value
    return callables


CALLABLES = list_public_callables()


@pytest.mark.parametrize("name", CALLABLES)
def test_public_callable_is_documented(name):
    value = CALLABLES[name]
    function, owner = value if isinstance(value, tuple) else (value, None)
    is_class = inspect.isclass(function)
    # A subclass inherits the documentation of its parent's parameters and attributes.
    sources = function.__mro__ if is_class else [getattr(owner, function.__name__) if owner else function]
    docstring = "\n".join(inspect.getdoc(source) or "" for source in sources)
    signature = inspect.signature(function, annotation_format=Format.STRING)
    parameters = [parameter for parameter in signature.parameters.values() if parameter.name not in ("self", "cls")]
    documented = set(re.findall(r"^ +\*{0,2}(\w+):", docstring, re.MULTILINE))
    assert docstring.strip()
    assert [parameter.name for parameter in parameters if parameter.name not in documented] == []
    # A chat template defines its variables, so `Chat` cannot list them.
    assert function is tlp.Chat or all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters)
    if not is_class and signature.return_annotation != "None":
        assert re.search(r"^(Returns|Yields):", docstring, re.MULTILINE)
