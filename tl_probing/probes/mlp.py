"""The multilayer perceptron probe."""

from collections.abc import Hashable, Sequence
from typing import NoReturn

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tl_probing.data.arguments import as_integer, as_positive_number, as_seed, require_choice
from tl_probing.numerics.moments import compute_mean_and_scale
from tl_probing.probes.estimator import as_penalty_list
from tl_probing.probes.probe import ClassIndices, ClassWeight, Criterion, Folds, Probe, find_best_row, select_dev_rows
from tl_probing.probes.solvers.logistic import count_outputs
from tl_probing.probes.solvers.networks import (
    ACTIVATIONS,
    LabeledRows,
    Trainer,
    compute_network_logits,
    initialize_layers,
)


class MLPProbe(Probe, kind="MLP probe"):
    """A small network on standardized rows, with early stopping on a held-out fifth of the groups.

    It can learn what the model never represented, so compare its accuracy with its selectivity or its
    description length, which `probe_sweep` reports.

    Args:
        width: The number of units in each hidden layer.
        depth: The number of hidden layers.
        activation: "relu", "gelu", "tanh" or "sigmoid".
        C: The inverse strength of the L2 penalty, as in `LinearProbe`.
        class_weight: None, "balanced", or a dict with a weight for each label.
        n_seeds: The number of initializations to train. The best on the held-out rows is selected.
        choose_by: Select the round and the initialization by held-out "accuracy" or "log_loss".
        learning_rate: Adam's step size.
        patience: Stop after this many rounds in which neither score improves.
        max_iter: The maximum number of rounds. A round is an epoch, or 10 steps if that is more.
        seed: The seed of the held-out groups, the initializations and the batch order.
        transfer: Accept activations from a model or site other than that of the training rows.

    Attributes:
        validation_: Each initialization's best held-out scores, and the round that reached them.
    """

    layers_: list[Tensor]
    mean_: Tensor
    scale_: Tensor
    n_iter_: int

    def __init__(
        self,
        width: int = 128,
        *,
        depth: int = 1,
        activation: str = "relu",
        C: float = 1.0,
        class_weight: ClassWeight = None,
        n_seeds: int = 3,
        choose_by: Criterion = "accuracy",
        learning_rate: float = 2e-3,
        patience: int = 5,
        max_iter: int = 500,
        seed: int = 0,
        transfer: bool = False,
    ) -> None:
        self.width = width
        self.depth = depth
        self.activation = activation
        self.C = C
        self.class_weight = class_weight
        self.n_seeds = n_seeds
        self.choose_by = choose_by
        self.learning_rate = learning_rate
        self.patience = patience
        self.max_iter = max_iter
        self.seed = seed
        self.transfer = transfer

    @property
    def n_parameters_(self) -> int:
        """The number of weights and biases."""
        return sum(layer.numel() for layer in self.layers_)

    def direction(self, label: Hashable = None) -> NoReturn:
        """Raise an error, because a nonlinear probe has no single direction.

        Args:
            label: The class, as for `LinearProbe.direction`.

        Returns:
            Never.

        Raises:
            ValueError: Always.
        """
        raise ValueError(
            "An MLP probe has no steering direction: the gradient toward a class differs from row to row, and "
            "the probe may have computed the label itself. Use a LinearProbe where tlp.diagnose says 'linear'."
        )

    def validate_parameters(self) -> None:
        super().validate_parameters()
        for name in ("width", "depth", "n_seeds", "patience", "max_iter"):
            as_integer(name, getattr(self, name), 1)
        if len(as_penalty_list(self.C, "C")) > 1:
            raise ValueError(f"C must be one number for MLPProbe, got {self.C!r}. capacity_sweep compares penalties.")
        as_positive_number("learning_rate", self.learning_rate)
        require_choice("activation", self.activation, ACTIVATIONS)
        as_seed(self.seed)

    def hidden_sizes(self) -> list[int]:
        """List the sizes of the hidden layers.

        Returns:
            `width`, repeated `depth` times.
        """
        return [self.width] * self.depth

    def _needs_held_out_rows(self) -> bool:
        return True

    def _select_held_out_rows(self, class_indices: ClassIndices, groups: np.ndarray) -> Folds:
        return select_dev_rows(class_indices, groups, self.seed)

    @torch.inference_mode(False)
    def fit_jointly(
        self,
        probes: Sequence[MLPProbe],
        x: Float[Tensor, "row d"],
        targets: Sequence[ClassIndices],
        held_out: Folds | None,
    ) -> None:
        if held_out is None or len(held_out) != 1:
            raise ValueError("MLPProbe needs exactly one dev set for early stopping, so it cannot be cross-validated.")
        sizes = [x.shape[1], *self.hidden_sizes(), count_outputs(len(self.classes_))]
        dev = torch.from_numpy(held_out[0]).to(x.device)
        mean, scale = compute_mean_and_scale(x[~dev])
        labels = torch.from_numpy(np.stack(targets)).to(x.device).repeat_interleave(self.n_seeds, dim=0)
        weights = torch.stack([self._compute_row_weights(target, x) for target in targets]).repeat_interleave(
            self.n_seeds, dim=0
        )
        train_rows, dev_rows = (
            LabeledRows(x[mask].sub_(mean).div_(scale), labels[:, mask], weights[:, mask]) for mask in (~dev, dev)
        )

        seeds = [as_seed(self.seed) * int(self.n_seeds) + index for index in range(self.n_seeds)]
        trainer = Trainer(
            activation=ACTIVATIONS[self.activation],
            C=as_penalty_list(self.C, "C")[0],
            learning_rate=self.learning_rate,
            patience=self.patience,
            max_rounds=self.max_iter,
            by_accuracy=self.choose_by == "accuracy",
            seed=as_seed(self.seed),
        )
        result = trainer.train(initialize_layers(sizes, seeds * len(probes), x), train_rows, dev_rows)
        columns = {name: getattr(result, name).tolist() for name in ("accuracy", "log_loss", "round", "converged")}
        table = pd.DataFrame({"start": seeds * len(probes)} | columns)
        for probe, offset in zip(probes, range(0, len(table), self.n_seeds), strict=True):
            scores = table.iloc[offset : offset + self.n_seeds].reset_index(drop=True)
            best = find_best_row(scores["accuracy"], scores["log_loss"], self.choose_by)
            probe.validation_ = scores.assign(chosen=scores.index == best)
            probe.layers_ = [layer[offset + best][None].to("cpu", copy=True) for layer in result.layers]
            probe.mean_ = mean.cpu()
            probe.scale_ = scale.cpu()
            probe.converged_ = bool(scores["converged"][best])
            probe.n_iter_ = int(scores["round"][best]) + self.patience

    def compute_logits(self, x: Float[Tensor, "row d"]) -> Float[Tensor, "row output"]:
        standardized = (x - self.mean_.to(x)).div_(self.scale_.to(x))
        return compute_network_logits(
            [layer.to(x) for layer in self.layers_], standardized, ACTIVATIONS[self.activation]
        )[0].T


def as_mlp_probe(mlp: object, default: MLPProbe) -> MLPProbe:
    """Return the `mlp` argument, or `default` for None, after checking its type and its parameters."""
    mlp = default if mlp is None else mlp
    if not isinstance(mlp, MLPProbe):
        raise TypeError(f"mlp must be a tlp.MLPProbe, got {type(mlp).__name__}.")
    mlp.validate_parameters()
    return mlp
