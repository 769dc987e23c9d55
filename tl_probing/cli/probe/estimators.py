"""The scikit-learn estimator that `--estimator` names."""

import difflib

from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import all_estimators


def build_estimator(name: str, is_balanced: bool) -> Pipeline:
    """Create the classifier or regressor `name` with its default parameters, after a standard scaler."""
    classes = dict(all_estimators(["classifier", "regressor"]))
    if name not in classes:
        nearest = difflib.get_close_matches(name, classes) or ["LinearSVC", "RandomForestClassifier"]
        raise ValueError(
            f"--estimator must be a scikit-learn classifier or regressor, such as {' or '.join(nearest)}, got {name!r}."
        )
    try:
        estimator = classes[name]()
    except TypeError:
        raise ValueError(f"--estimator {name} has required parameters, so pass it to tlp.probe_sweep.") from None
    if is_balanced:
        if "class_weight" not in estimator.get_params():
            raise ValueError(f"--balanced requires an estimator with class_weight, but {name} has none.")
        estimator.set_params(class_weight="balanced")
    return make_pipeline(StandardScaler(), estimator)
