"""`hook_resid_mid` on the bridge, which is the input of a norm and not always the residual stream."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tl_probing.lens.hook_points.hook_scope import HookScope
from tl_probing.lens.hook_points.sites import get_parent_module
from tl_probing.lens.models.interface import Model, is_bridge

_RESID_MID = "hook_resid_mid"


def misses_skip_connection(model: Model | None, site: str) -> bool:
    """Return whether an edit at `site` reaches only the MLP, as one at `hook_resid_mid` does on the bridge."""
    return site.endswith(_RESID_MID) and is_bridge(model)


def attach_order_check(scope: HookScope, model: Model, site: str, point: Any) -> None:
    """Raise in the pass if `hook_resid_mid` fires after the MLP, as it does in post-norm blocks such as BERT's."""
    if not misses_skip_connection(model, site):
        return
    has_fired: list[bool] = []

    def require_fired(_: Tensor) -> None:
        if not has_fired:
            raise ValueError(
                f"In this model's blocks, {site} is not the residual stream between attention and the MLP: "
                "it fires after the MLP. Use hook_resid_pre, hook_resid_post or ln1.hook_out."
            )

    scope.add_hook(point, lambda _: has_fired.append(True))
    scope.add_hook(get_parent_module(model, site).hook_mlp_out, require_fired)


def attach_edit(
    scope: HookScope, model: Model, points: Mapping[str, Any], site: str, edit: Callable[[Tensor], Tensor]
) -> None:
    """Attach `edit` at `site`. If the skip connection would miss the change, add it to the block's output too."""
    if not misses_skip_connection(model, site):
        scope.add_hook(points[site], edit)
        return
    block_prefix = site.removesuffix(_RESID_MID)
    activations: dict[str, Tensor] = {}

    def edit_mid(mid: Tensor) -> Tensor:
        edited = edit(mid)
        activations["change"] = edited - mid
        return edited

    def add_change_to_post(post: Tensor) -> Tensor:
        return post + activations.pop("change")

    def require_residual_sum(post: Tensor) -> None:
        expected = activations.pop("mid") + activations.pop("mlp")
        if (post - expected).norm() > 8 * torch.finfo(post.dtype).eps * expected.norm():
            raise ValueError(f"In this model's blocks, {site} is not the residual stream. Choose another site.")

    scope.add_hook(points[site], lambda mid: activations.update(mid=mid), first=True)
    scope.add_hook(points[site], edit_mid)
    scope.add_hook(points[f"{block_prefix}hook_mlp_out"], lambda mlp: activations.update(mlp=mlp))
    scope.add_hook(points[f"{block_prefix}hook_resid_post"], add_change_to_post, first=True)
    scope.add_hook(points[f"{block_prefix}hook_resid_post"], require_residual_sum, first=True)
