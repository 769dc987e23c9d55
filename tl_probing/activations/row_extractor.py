"""Running batches through the model, and copying the selected tokens' activations into their rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_probing.activations.plan import ExtractionPlan
from tl_probing.lens.hook_points.heads import resolve_heads
from tl_probing.lens.models.interface import Model
from tl_probing.lens.passes.out_of_memory import AdaptiveBatchSizer
from tl_probing.lens.passes.recording import record_sites
from tl_probing.lens.positions.selection import Selection
from tl_probing.lens.tokenization.tokens import Tokens
from tl_probing.numerics.rows import promote_to_float32
from tl_probing.numerics.transfer import RowWriter, copy_to_device

type Batch = Int[np.ndarray, " batch"]
type Matrices = dict[str, Float[Tensor, "row d"]]


class RowExtractor:
    """Reads the rows of a plan. After any batch, `n_heads` has the count for each per-head site."""

    def __init__(
        self, model: Model, points: Mapping[str, Any], tokens: Tokens, plan: ExtractionPlan, heads: Any
    ) -> None:
        self.model = model
        self.points = points
        self.tokens = tokens
        self.plan = plan
        self.heads = heads
        self.n_heads: dict[str, int] = {}
        self._batch_sizer = AdaptiveBatchSizer()
        # Searching all the plan's tokens for each batch would take quadratic time.
        self._by_example = np.argsort(plan.tokens.example, kind="stable")
        self._starts = np.searchsorted(plan.tokens.example[self._by_example], np.arange(len(tokens) + 1))

    def get_rows_for_examples(self, examples: Batch) -> Int[np.ndarray, " row"]:
        # With `return_counts`, NumPy sorts instead of hashing, which is many times faster on sorted rows.
        return np.unique(self.plan.row[self._get_token_indices(examples)], return_counts=True)[0]

    def read(
        self, batches: Sequence[Batch], device: str | torch.device = "cpu", on_progress: Callable[[int], object] = int
    ) -> Matrices:
        """Return the rows of these batches' examples, in order. `on_progress` receives each pass's token count."""
        rows = self.get_rows_for_examples(np.concatenate(batches))
        matrices: Matrices = {}
        writer = RowWriter()

        def run_batch(batch: Batch) -> None:
            token_indices = self._get_token_indices(batch)
            token_counts = self._starts[batch + 1] - self._starts[batch]
            examples = np.repeat(np.arange(len(batch)), token_counts)
            selection = Selection(examples, self.plan.tokens.position[token_indices])
            batch_rows, row_of_token = np.unique(self.plan.row[token_indices], return_inverse=True)
            destination = torch.from_numpy(np.searchsorted(rows, batch_rows))

            def write_rows(site: str, activation: Tensor) -> None:
                values = self._select_heads(site, activation)
                if self.plan.pool in ("mean", "max"):
                    values = _pool_tokens(values, row_of_token, len(batch_rows), self.plan.pool)
                if site not in matrices:
                    matrices[site] = torch.empty(len(rows), values.shape[1], dtype=values.dtype, device=device)
                writer.write(matrices[site], destination, values)

            record_sites(self.model, self.tokens.take(batch), self.points, write_rows, selection, may_repeat=True)

        for batch in batches:
            for sub_batch, _ in self._batch_sizer.run_in_batches(
                batch, run_batch, int(self.tokens.lengths[batch].max())
            ):
                on_progress(int(self.tokens.lengths[sub_batch].sum()))
        writer.flush()
        self._require_finite(matrices, rows)
        return {site: matrices[site] for site in self.points}

    def run_self_test(self, batch: Batch) -> list[Tensor]:
        return [promote_to_float32(rows).sum(0) for rows in self.read([batch]).values()]

    def _get_token_indices(self, examples: Batch) -> Int[np.ndarray, " token"]:
        return np.concatenate([self._by_example[self._starts[index] : self._starts[index + 1]] for index in examples])

    def _select_heads(self, site: str, values: Float[Tensor, "token ..."]) -> Float[Tensor, "token d"]:
        if heads := resolve_heads(self.heads, values.shape[1:], site):
            self.n_heads[site] = len(heads)
            return values.index_select(1, copy_to_device(torch.tensor(heads, device="cpu"), values.device)).flatten(1)
        return values

    def _require_finite(self, matrices: Matrices, rows: Int[np.ndarray, " row"]) -> None:
        for site, matrix in matrices.items():
            # The extremes take one pass and no copy, and any NaN or infinity shows in them.
            if len(matrix) and not torch.stack(matrix.aminmax()).isfinite().all():
                example = self.plan.rows["example"].iloc[rows[int((~matrix.isfinite()).any(1).nonzero()[0])]]
                raise ValueError(f"The model's activations at {site} contain NaN or infinity for example {example}.")


def _pool_tokens(
    values: Float[Tensor, "token d"], row: Int[np.ndarray, " token"], row_count: int, pool: str
) -> Float[Tensor, "row d"]:
    values = promote_to_float32(values)
    pooled = values.new_empty(row_count, values.shape[1])
    index = copy_to_device(torch.from_numpy(row), values.device)[:, None].expand_as(values)
    return pooled.scatter_reduce_(0, index, values, "mean" if pool == "mean" else "amax", include_self=False)
