"""Sites: TransformerLens hook names, with `*` for the layer."""

import difflib
import re
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

from jaxtyping import Float
from torch import Tensor

from tl_probing.lens import release_workarounds
from tl_probing.lens.models.interface import Model, is_bridge, require_model

type Sites = str | Sequence[str]

_CONFIG_FLAGS = {
    "hook_result": "use_attn_result",
    "hook_attn_in": "use_attn_in",
    "hook_mlp_in": "use_hook_mlp_in",
    **dict.fromkeys(("hook_q_input", "hook_k_input", "hook_v_input"), "use_split_qkv_input"),
}
_SUGGESTION_COUNT = 5
_BEFORE_ATTENTION = re.compile(r"blocks\.\d+\.(ln1\.hook_\w+|attn\.hook_in)")


def match_sites(patterns: Sites, names: Sequence[str]) -> list[str]:
    """Return the names that match, in the order of `patterns` and by layer within a pattern."""
    patterns = list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]
    if not patterns:
        raise ValueError("sites must contain at least one site, but is empty.")
    matched: list[str] = []
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"A site must be a hook name such as 'blocks.*.hook_resid_post', got {pattern!r}.")
        expression = re.escape(pattern).replace(r"\*", r"\d+")
        candidates = [pattern] if pattern in names else filter(re.compile(expression).fullmatch, names)
        pattern_matches = sorted(candidates, key=lambda name: get_layer(name) or 0)
        if not pattern_matches:
            raise ValueError(f"Unknown site {pattern!r}. The nearest are: {_format_nearest_sites(pattern, names)}.")
        matched += pattern_matches
    return list(dict.fromkeys(matched))


def _format_nearest_sites(pattern: str, names: Sequence[str]) -> str:
    if layer := re.match(r"blocks\.(-?\d+)\.", pattern):
        # If only the layer is wrong, the nearest names have the nearest layers. A negative layer counts from the end.
        suffix = pattern[layer.end() :]
        layers = [int(name.split(".")[1]) for name in names if name == f"blocks.{get_layer(name)}.{suffix}"]
        if layers:
            target = int(layer[1]) if int(layer[1]) >= 0 else max(layers) + 1 + int(layer[1])
            nearest_layers = sorted(layers, key=lambda index: abs(index - target))[:_SUGGESTION_COUNT]
            return ", ".join(f"blocks.{index}.{suffix}" for index in nearest_layers)
    spellings = names if layer else {re.sub(r"\.\d+\.", ".*.", name) for name in names}
    return ", ".join(difflib.get_close_matches(pattern, list(spellings), n=_SUGGESTION_COUNT, cutoff=0))


def find_sites(model: Model, patterns: Sites) -> dict[str, Any]:
    """Return the hook point of each matching site, keyed by the caller's spelling."""
    require_model(model)
    points = model.hook_dict
    sites = match_sites(patterns, list(points))
    for site in sites:
        require_site_enabled(model, site)
        # SAELens leaves the aliases of a replaced hook point in `hook_dict`, where they never fire.
        if f"{points[site].name}.hook_sae_output" in points:
            name = site if f"{site}.hook_sae_output" in points else points[site].name
            raise ValueError(f"An SAE has replaced {site}. Use {name}.hook_sae_input or {name}.hook_sae_output.")
    return {site: points[site] for site in sites}


def require_site_enabled(model: Model, site: str) -> None:
    flag = _CONFIG_FLAGS.get(site.rpartition(".")[2])
    if flag and not getattr(model.cfg, flag):
        raise ValueError(f"{site} is disabled. Call model.set_{flag}(True) first.")


def require_editable(model: Model, site: str, point: Any = None) -> None:
    """Raise ValueError if the model would discard an edit at `site`. `point` is its hook point, if known."""
    require_site_enabled(model, site)
    if not is_bridge(model):
        return
    name = getattr(point, "name", None) or site
    hook_name = name.rpartition(".")[2]
    if is_attention_map(name) and release_workarounds.fires_after_use(get_parent_module(model, name), hook_name):
        raise ValueError(
            f"An edit at {site} would have no effect: this architecture computes attention inside its Hugging Face "
            "module, and the hook fires afterwards. Edit attn.hook_q, hook_k, hook_v or hook_z instead."
        )
    if ".hook_resid_mid.hook_sae_" in site:
        raise ValueError(
            f"On a TransformerBridge, an edit at {site} would reach the MLP but not the skip connection. "
            "Use an SAE at another site."
        )
    if name.endswith("hook_router_scores"):
        raise ValueError(f"An edit at {site} would have no effect: the hook fires after the experts have run.")
    if _BEFORE_ATTENTION.fullmatch(name):
        for flag, alternative in (("use_split_qkv_input", "hook_q_input"), ("use_attn_in", "hook_attn_in")):
            if getattr(model.cfg, flag, False) and _bypasses_first_norm(model.blocks[get_layer(name)]):
                raise ValueError(
                    f"An edit at {site} would have no effect while {flag}=True, because attention then reads the "
                    f"residual stream directly. Edit attn.{alternative}, or call model.set_{flag}(False)."
                )


def _bypasses_first_norm(block: Any) -> bool:
    return getattr(getattr(block, "attn", None), "_ln1_module", None) is not None


def get_parent_module(model: Model, site: str) -> Any:
    """Return the module that has the hook point `site` as an attribute."""
    return reduce(
        lambda module, key: module[int(key)] if key.isdigit() else getattr(module, key), site.split(".")[:-1], model
    )


def get_layer(site: str) -> int | None:
    match = re.match(r"blocks\.(\d+)\.", site)
    return int(match[1]) if match else None


def is_attention_map(site: str) -> bool:
    return site.endswith(("hook_pattern", "hook_attn_scores"))


def is_packable(site: str) -> bool:
    """Return whether `site` is in a block and has no entries for the cached keys of earlier tokens."""
    return get_layer(site) is not None and not is_attention_map(site) and not site.endswith("hook_rot_k")


def view_by_position(activation: Tensor, site: str, point: Any) -> Float[Tensor, "batch pos ..."]:
    """Return a view with positions on axis 1. Applying it twice restores the model's layout."""
    has_vectors = isinstance(activation, Tensor) and activation.ndim >= 3 and activation.is_floating_point()
    if not has_vectors or re.search("rotary_emb|hook_cos|hook_sin", site):
        raise ValueError(f"{site} does not hold a vector for each token.")
    position_axis = release_workarounds.get_position_axis(point, site, activation)
    heads_first = is_attention_map(site) or position_axis in (2, -2)
    return activation.transpose(1, 2) if heads_first else activation


def require_vector_per_token(activation: Tensor, site: str, shape: Sequence[int]) -> None:
    if tuple(activation.shape[:2]) != tuple(shape):
        raise ValueError(
            f"{site} does not hold a vector for each token: its shape is {tuple(activation.shape)} "
            f"for tokens of shape {tuple(shape)}."
        )


def make_never_fired_error(sites: Sequence[str]) -> ValueError:
    return ValueError(f"The model's forward pass never reached {', '.join(sites)}. Choose another site.")


def sites(model: Model, patterns: Sites) -> list[str]:
    """Expand site patterns to a model's hook names.

    Args:
        model: A `TransformerBridge` or a `HookedTransformer`.
        patterns: A hook name with `*` for the layer, such as "blocks.*.hook_resid_post", or a list of them.

    Returns:
        The matching names, in the order of `patterns` and by layer within a pattern, without duplicates.

    Raises:
        ValueError: If a pattern matches no hook name, or a matching site is disabled in `model.cfg`.
    """
    return list(find_sites(model, patterns))
