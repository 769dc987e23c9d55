"""The model's own answer to each contrast pair: which side it finds more probable."""

import numpy as np
import pandas as pd
from jaxtyping import Float

from tl_probing.activations.settings import ExtractionSettings
from tl_probing.experiments.probing.ccs.pairs import ContrastPairs
from tl_probing.lens.models.interface import Model
from tl_probing.lens.runner.runner import open_runner
from tl_probing.lens.tokenization.tokens import encode_prompts
from tl_probing.metrics.next_token import Loss
from tl_probing.metrics.terms import prepare_terms, run_terms
from tl_probing.probes.ccs import compute_orientation

type Margins = Float[np.ndarray, " pair"]


def compute_log_probability_margins(model: Model, pairs: ContrastPairs, progress: bool) -> Margins:
    """Return each statement's log-probability minus its negation's, in nats."""
    settings = ExtractionSettings.from_provenance(pairs.yes.acts.provenance)
    texts = [text for side in pairs.get_texts() for text in side]
    tokens = encode_prompts(model, texts, prepend_bos=settings.prepend_bos, truncate=settings.truncate)
    terms = prepare_terms(Loss(pos=slice(0, None)), model, tokens, allow_empty=True)
    with open_runner(model, [], None, progress) as runner:
        mean_losses, _ = run_terms(runner, terms, lambda _: [[]])
    yes_loss, no_loss = np.split(np.where(tokens.lengths > 1, mean_losses * (tokens.lengths - 1), 0), 2)
    return no_loss - yes_loss


def predict_zero_shot(
    train_margins: Margins, train_wordings: np.ndarray, train_codes: np.ndarray, margins: Margins, wordings: np.ndarray
) -> np.ndarray:
    """Predict class indices from margins that are centered on their wording's training mean, and oriented as in CCS.

    Without centering, the shorter or more common wording would win in nearly every pair.
    """
    means = pd.Series(train_margins).groupby(train_wordings).mean()
    sign = compute_orientation(train_margins - means[train_wordings].to_numpy(), train_codes)
    return (sign * (margins - means.reindex(wordings, fill_value=train_margins.mean()).to_numpy()) > 0).astype(np.int64)
