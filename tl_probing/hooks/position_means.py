"""Replacing activations by the mean at their position."""

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from tl_probing.artifacts.provenance import Provenance
from tl_probing.hooks.edit import Edit
from tl_probing.hooks.patch import Patch
from tl_probing.hooks.token_hook import TokenIndex


class PositionMeans(Edit, kind="position means"):
    """Mean ablation by position, as `fit_position_means` returns it.

    Args:
        means: The `[template, pos, d]` means of the reference prompts. Position 0 is BOS if they have one.
        lengths: The number of positions of each template that hold a mean.
        prompt_templates: The template index of each prompt to edit, or None if `means` has one template for all.
        provenance: The provenance of the reference activations.
    """

    def __init__(
        self,
        means: Float[Tensor, "template pos d"],
        lengths: Int[np.ndarray, " template"],
        prompt_templates: Int[np.ndarray, " example"] | None,
        provenance: Provenance,
    ) -> None:
        self.means = means
        self.lengths = lengths
        self.prompt_templates = prompt_templates
        self.width = means.shape[-1]
        self.provenance = provenance

    def apply(self, x: Float[Tensor, "row d"]) -> Float[Tensor, "row d"]:
        """Raise an error, because rows outside a hook have no position.

        Args:
            x: The `[row, d]` activations.

        Returns:
            Never.

        Raises:
            TypeError: Always.
        """
        raise TypeError("PositionMeans requires each row's position. Use it as a hook, with .at(site, pos=...).")

    def for_place(self, place: TokenIndex) -> Edit:
        """Gather each token's mean.

        Args:
            place: The tokens that the rows belong to.

        Returns:
            A `Patch` with one row for each token.

        Raises:
            ValueError: If the prompts do not match their templates, or a position has no mean.
        """
        template = self._get_prompt_templates(place.prompts.lengths)[place.example]
        if len(uncovered := np.flatnonzero(place.position >= self.lengths[template])):
            raise ValueError(
                f"No reference prompt has position {place.position[uncovered[0]]}, which is selected in prompt "
                f'{place.example[uncovered[0]]}. Use longer reference prompts, or during="prompt" in generation.'
            )
        patch = Patch(self.means[template, place.position])
        patch.width = self.width
        return patch

    def _get_prompt_templates(self, prompt_lengths: Int[np.ndarray, " example"]) -> Int[np.ndarray, " example"]:
        if self.prompt_templates is None:
            return np.zeros_like(prompt_lengths)
        if len(self.prompt_templates) != len(prompt_lengths):
            raise ValueError(
                f"These means name the templates of {len(self.prompt_templates)} prompts, but the call has "
                f"{len(prompt_lengths)}. Pass prompt_templates= to fit_position_means."
            )
        expected = self.lengths[self.prompt_templates]
        if len(unequal := np.flatnonzero(prompt_lengths != expected)):
            raise ValueError(
                f"Prompt {unequal[0]} has {prompt_lengths[unequal[0]]} tokens, but the reference prompts of its "
                f"template have {expected[unequal[0]]}, so their positions do not correspond."
            )
        return self.prompt_templates
