"""The result of a minimum description length code (Voita and Titov 2020)."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float


class CodeLength(NamedTuple):
    """The description length of a set of labels.

    Attributes:
        row_bits: The bits attributed to each row. Their sum is the total length.
        data_bits: The part of the total that encodes the labels given the final probe. The rest is the model cost.
        curve: The learning curve.
        settings: The selected probe settings.
        converged: Whether every fit converged.
    """

    row_bits: Float[np.ndarray, " row"]
    data_bits: float
    curve: pd.DataFrame
    settings: dict[str, Any]
    converged: bool
