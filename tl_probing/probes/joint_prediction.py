"""The predictions of many probes on the same rows."""

from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any

import numpy as np
from jaxtyping import Float

from tl_probing.probes.affine import apply_affine_map
from tl_probing.probes.linear import LinearProbe
from tl_probing.probes.probe import Probe
from tl_probing.probes.solvers.logistic import compute_log_probabilities

_MAX_LOGITS_PER_BATCH = 1 << 24


def predict_jointly(probes: Sequence[Probe], X: Any) -> Iterator[tuple[Float[np.ndarray, "row classes"], np.ndarray]]:
    """Yield the log-probabilities and the predicted labels of each probe. All were fitted on the same rows."""
    linear_probes = [probe for probe in probes if type(probe) is LinearProbe]
    if len(linear_probes) < len(probes):
        for probe in probes:
            log_probabilities = probe.predict_log_proba(X)
            is_most_probable = type(probe).predict is Probe.predict
            yield (
                log_probabilities,
                probe.classes_[log_probabilities.argmax(1)] if is_most_probable else probe.predict(X),
            )
        return
    x = probes[0]._validate_test_rows(X, transfer=False)
    batch_size = max(1, _MAX_LOGITS_PER_BATCH // (len(x) * max(len(probe.coef_) for probe in linear_probes)))
    for batch in batched(linear_probes, batch_size, strict=False):
        coef = np.concatenate([probe.coef_ for probe in batch])
        intercept = np.concatenate([probe.intercept_ for probe in batch])
        all_logits = apply_affine_map(x, coef, intercept, batch[0].mean_).T.cpu().contiguous().double()
        for probe, logits in zip(batch, all_logits.split([len(probe.coef_) for probe in batch]), strict=True):
            log_probabilities = compute_log_probabilities(logits).T.numpy()
            yield log_probabilities, probe.classes_[log_probabilities.argmax(1)]
