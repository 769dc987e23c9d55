"""The provenance type, library versions, and the check that two records name the same site."""

import re
from functools import cache
from importlib import metadata
from typing import Any

type Provenance = dict[str, Any]

_LIBRARIES = ("tl-probing", "transformer-lens", "transformers", "torch", "numpy", "scikit-learn")


@cache
def _get_version(library: str) -> str:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return "not installed"


def get_library_versions() -> dict[str, str]:
    return {library: _get_version(library) for library in _LIBRARIES}


def require_same_site(fitted: Provenance, actual: Provenance, subject: object) -> None:
    """Raise `ValueError` if both records name a site and the two sites hold different activations."""
    fitted_site, actual_site = fitted.get("site"), actual.get("site")
    if fitted_site and actual_site and _normalize_site(fitted_site) != _normalize_site(actual_site):
        raise ValueError(
            f"{subject} was fitted at {fitted_site}, but these rows come from {actual_site}. "
            "Pass transfer=True to apply it to another site."
        )


def _normalize_site(site: str) -> str:
    """Map the aliases of a block boundary to one name: a block's output is the next block's input."""
    if match := re.fullmatch(r"(blocks\.)(\d+)\.hook_(?:(resid_post|out)|resid_pre|in)", site):
        return f"{match[1]}{int(match[2]) + bool(match[3])}.hook_resid_pre"
    return site
