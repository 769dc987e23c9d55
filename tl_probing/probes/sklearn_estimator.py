"""What the adapters of scikit-learn's classifiers and regressors share: seeding, description and saving."""

import copy
import re
import warnings
from functools import cached_property
from typing import Any, Self

import numpy as np
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import Pipeline
from torch import Tensor

from tl_probing.artifacts.provenance import Provenance
from tl_probing.data.arguments import as_seed
from tl_probing.probes.estimator import Estimator
from tl_probing.probes.sklearn_state import decode_state, encode_state

_MAX_DESCRIPTION_LENGTH = 2000


class SklearnAdapter(Estimator):
    """An estimator that fits copies of another, which follows scikit-learn's interface.

    Args:
        estimator: The estimator or pipeline. It is never modified.
        seed: The value of each `random_state` parameter that is None.
        transfer: Accept activations from a model or site other than that of the training rows.
    """

    # The plain form of `estimator` and `estimator_` in a loaded adapter. Each is decoded on first use.
    saved_states: dict[str, Any]

    def __init__(self, estimator: Any = None, *, seed: int = 0, transfer: bool = False) -> None:
        self.__dict__["estimator"] = estimator
        self.seed = seed
        self.transfer = transfer

    @cached_property
    def estimator(self) -> Any:
        """The unfitted estimator."""
        return decode_state(self.saved_states.get("estimator"))

    @cached_property
    def estimator_(self) -> Any:
        """The fitted copy of `estimator`. A classifier's classes are indices into `classes_`."""
        if "saved_states" not in vars(self):
            raise AttributeError(f"This {type(self).__name__} is not fitted.")
        if "estimator_" not in self.saved_states:
            raise ValueError("This probe has no fitted estimator: drop_estimators removed it, or it was never fitted.")
        return decode_state(self.saved_states["estimator_"])

    def describe(self) -> Provenance:
        """Describe this estimator for a result's provenance.

        Returns:
            The class name of `estimator`, or of a pipeline's last step, as `family`, and its parameters as text.
        """
        estimator = self.estimator
        text = estimator.__repr__(_MAX_DESCRIPTION_LENGTH) if hasattr(estimator, "_repr_html_") else repr(estimator)
        # A function's address differs between processes, which compare their settings.
        text = re.sub(r" at 0x\w+", "", " ".join(text.split()))
        return {"family": type(_get_final_step(estimator)).__name__, "estimator": text, "seed": self.seed}

    def validate_parameters(self) -> None:
        as_seed(self.seed)
        if not hasattr(self.estimator, "get_params"):
            raise TypeError(f"estimator must be a scikit-learn estimator, got {self.estimator!r}.")

    def drop_estimator(self) -> Self:
        """Remove the estimator, so that everything else can be saved.

        Returns:
            A copy that cannot predict.
        """
        dropped = copy.copy(self)
        for name in ("estimator", "estimator_"):
            dropped.__dict__.pop(name, None)
        dropped.saved_states = {}
        return dropped

    def _fit_estimator(self, x: np.ndarray, y: np.ndarray, **parameters: Any) -> tuple[Any, bool]:
        """Return a fitted copy of `estimator` with these parameters, and whether it converged."""
        estimator = clone(self.estimator)
        seeds = {name: self.seed for name, value in self._find_parameters("random_state").items() if value is None}
        estimator.set_params(**seeds, **parameters)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ConvergenceWarning)
            estimator.fit(x, y)
        others = [warning for warning in caught if not issubclass(warning.category, ConvergenceWarning)]
        for warning in others:
            warnings.warn(warning.message, stacklevel=2)
        return estimator, len(others) == len(caught)

    def _find_parameters(self, name: str) -> dict[str, Any]:
        """Return the parameters called `name` of `estimator` and of the estimators within it, by full name."""
        return {key: value for key, value in self.estimator.get_params().items() if key.rpartition("__")[2] == name}

    def _count_coefficients(self) -> int:
        estimator = _get_final_step(self.estimator_)
        weights = [*getattr(estimator, "coefs_", ()), *getattr(estimator, "intercepts_", ())]
        if hasattr(estimator, "coef_"):
            weights += [estimator.coef_, getattr(estimator, "intercept_", ())]
        return sum(map(np.size, weights))

    def _get_saved_attributes(self) -> dict[str, Any]:
        states = dict(vars(self).get("saved_states", {}))
        try:
            states |= {
                name: encode_state(vars(self)[name]) for name in ("estimator", "estimator_") if name in vars(self)
            }
        except TypeError as error:
            raise TypeError(
                f"Cannot save this {type(self.estimator).__name__} without pickle: {error}. To save a sweep without "
                "its estimators, use sweep.drop_estimators().save(path); each is in sweep.probes[site].estimator_."
            ) from None
        return super()._get_saved_attributes() | {"saved_states": states}


def is_sklearn_estimator(value: object) -> bool:
    """Return whether `value` is an estimator instance that is not one of this package's."""
    has_interface = all(hasattr(value, name) for name in ("fit", "predict", "get_params"))
    return has_interface and not isinstance(value, type | Estimator)


def _get_final_step(estimator: Any) -> Any:
    return estimator[-1] if isinstance(estimator, Pipeline) else estimator


def copy_to_array(x: Tensor) -> np.ndarray:
    """Copy rows to the host, because an estimator may modify its input, as `StandardScaler(copy=False)` does."""
    return x.detach().cpu().numpy().copy()
