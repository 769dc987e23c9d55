"""The sites at which the residual stream receives new values."""

from tl_probing.lens.models.interface import Model, require_model

# The output of the sublayer that precedes the MLP: attention, or the recurrent layer of a hybrid model.
_FIRST_SUBLAYER_OUTPUTS = ("hook_attn_out", "linear_attn.hook_out", "mixer.hook_out")


def find_residual_sites(model: Model) -> list[str]:
    """List the sites at which `AblateDirection` removes a direction from the whole residual stream.

    Ablating only at `hook_resid_post` would let each MLP read what its block's attention has just written.

    Args:
        model: A `TransformerBridge` or a `HookedTransformer`.

    Returns:
        The first block's input, and then for each block its attention output and its own output.
    """
    require_model(model)
    names = model.hook_dict
    sites = ["blocks.0.hook_resid_pre" if "blocks.0.hook_resid_pre" in names else "blocks.0.hook_in"]
    for layer in range(len(model.blocks)):
        for alternatives in (_FIRST_SUBLAYER_OUTPUTS, ("hook_resid_post", "hook_out")):
            sites += [site for name in alternatives if (site := f"blocks.{layer}.{name}") in names][:1]
    return sites
