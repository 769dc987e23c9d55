"""The base class of all supervised probes: input validation, groups and provenance."""

from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data
from torch import Tensor

from tl_probing.artifacts.model_identity import require_same_model
from tl_probing.artifacts.provenance import Provenance, require_same_site
from tl_probing.artifacts.saveable import Saveable
from tl_probing.data.activation_tensor import get_groups, get_provenance
from tl_probing.data.arguments import as_positive_number
from tl_probing.data.labels import as_array, as_labels
from tl_probing.numerics.rows import as_rows

# scikit-learn's metadata routing and callback state, which is not saved.
_SKLEARN_STATE_PREFIXES = ("_metadata_request", "_skl", "_parent_callback", "_callback_fit")


class Estimator(Saveable, BaseEstimator):
    """A scikit-learn estimator that takes tensors or arrays, and computes on the activations' device.

    Attributes:
        provenance_: Where the training rows came from. Rows from another model or site are rejected, unless the
            estimator or the call has `transfer=True`.
    """

    provenance_: Provenance

    def describe(self) -> Provenance:
        """Describe this estimator for a result's provenance.

        Returns:
            The class name as `family`, and the constructor arguments other than `cv` and `transfer`.
        """
        settings = {name: value for name, value in self.get_params().items() if name not in ("cv", "transfer")}
        return {"family": type(self).__name__, **settings}

    def validate_parameters(self) -> None:
        """Raise `TypeError` or `ValueError` for an invalid constructor argument. `fit` calls it first."""

    def _get_saved_attributes(self) -> dict[str, Any]:
        attributes = super()._get_saved_attributes()
        return {name: value for name, value in attributes.items() if not name.startswith(_SKLEARN_STATE_PREFIXES)}

    def _validate_rows(self, X: ArrayLike, *, reset: bool) -> Float[Tensor, "row d"]:
        if isinstance(X, Tensor):
            rows = as_rows(X)
            return validate_data(self, rows, reset=reset, skip_check_array=True)
        return as_rows(validate_data(self, X, reset=reset, dtype=[np.float64, np.float32, np.float16]))

    def _validate_test_rows(self, X: ArrayLike, transfer: bool) -> Float[Tensor, "row d"]:
        check_is_fitted(self, "provenance_")
        if not (transfer or getattr(self, "transfer", False)):
            require_same_origin(self.provenance_, X, "This probe")
        return self._validate_rows(X, reset=False)

    def _validate_targets(self, y: ArrayLike | None) -> np.ndarray:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        targets = as_array(y)
        return column_or_1d(targets, warn=True) if targets.ndim == 2 else targets


def require_same_origin(fitted: Provenance, rows: object, subject: object) -> None:
    """Raise `ValueError` if `rows` are known to come from another model or site than `fitted` names."""
    provenance = get_provenance(rows)
    require_same_model(fitted, provenance, subject)
    require_same_site(fitted, provenance, subject)


def require_common_origin(first: Provenance, second: Provenance, names: str) -> None:
    """Raise `ValueError` unless two arguments share their model and site, in a call that has no `transfer`."""
    try:
        require_same_model(first, second, names)
    except ValueError:
        models = " and ".join(
            f"{model['name']} ({model['fingerprint']})" for model in (first["model"], second["model"])
        )
        raise ValueError(f"{names} must come from one model, but one is from another model: {models}.") from None
    try:
        require_same_site(first, second, names)
    except ValueError:
        raise ValueError(f"{names} must come from one site, got {first['site']} and {second['site']}.") from None


def get_row_groups(X: ArrayLike, groups: ArrayLike | None, n_rows: int) -> np.ndarray:
    """Return `groups`, else the groups that `X` carries, else a separate group for each row."""
    groups = get_groups(X) if groups is None else groups
    return np.arange(n_rows) if groups is None else as_labels(groups, n_rows, "group")


def as_penalty_list(value: Any, name: str) -> list[float]:
    """Convert a positive number, or a sequence of them, to a sorted list of distinct values."""
    is_sequence = isinstance(value, list | tuple | range | set) or getattr(value, "ndim", 0) > 0
    penalties = {as_positive_number(name, item) for item in (value if is_sequence else [value])}
    if not penalties:
        raise ValueError(f"{name} must contain at least one positive number, got {value!r}.")
    return sorted(penalties)
