"""Sweeps as an expert writes them: plain Hugging Face, one batch for each layer, and only the logits that are read."""

from contextlib import ExitStack

import torch
from timing import get_hugging_face_blocks
from torch.utils._pytree import tree_map_only

CORRECT, INCORRECT = 1000, 2000


def get_attention_output_projection(block):
    return block.attn.c_proj if hasattr(block, "attn") else block.self_attn.o_proj


def record_calls(module, submodules, ids):
    """Run `ids`, and return the positional and keyword arguments of each of `submodules`."""
    calls = []
    with ExitStack() as stack:
        for submodule in submodules:
            handle = submodule.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
            stack.enter_context(handle)
        module.base_model(ids, use_cache=False)
    return calls


def compute_last_logit_diff(module, final_states):
    return final_states[:, -1] @ (module.lm_head.weight[CORRECT] - module.lm_head.weight[INCORRECT])


def run_upper_blocks(module, hidden, calls, first_layer):
    """Return the mean logit difference of each variant in `hidden`, which is `[variant, prompt, pos, d_model]`."""
    blocks, final_norm = get_hugging_face_blocks(module)
    variant_count = len(hidden)
    hidden = hidden.flatten(0, 1)
    for block, call in zip(blocks[first_layer:], calls[first_layer:], strict=True):
        # All prompts have the same positions.
        args, kwargs = tree_map_only(torch.Tensor, lambda argument: argument[:1], call)
        hidden = block(hidden, *args[1:], **kwargs)
    return compute_last_logit_diff(module, final_norm(hidden[:, -1:])).view(variant_count, -1).mean(1)


def patch_positions(module, clean, corrupt):
    """Patch the input of each block at each position."""
    blocks, _ = get_hugging_face_blocks(module)
    clean_calls, corrupt_calls = (record_calls(module, blocks, ids) for ids in (clean, corrupt))
    positions = torch.arange(clean.shape[1])
    values = []
    for layer in range(len(blocks)):
        hidden = corrupt_calls[layer][0][0].repeat(len(positions), 1, 1, 1)
        hidden[positions, :, positions] = clean_calls[layer][0][0].transpose(0, 1)
        values.append(run_upper_blocks(module, hidden, corrupt_calls, layer))
    return torch.cat(values).numpy()


def patch_heads(module, clean, corrupt):
    """Patch each head's output at all positions."""
    blocks, _ = get_hugging_face_blocks(module)
    projections = list(map(get_attention_output_projection, blocks))
    clean_calls, corrupt_calls = record_calls(module, projections, clean), record_calls(module, blocks, corrupt)
    heads = torch.arange(module.config.num_attention_heads)
    values = []
    for layer, projection in enumerate(projections):

        def patch(_, args, source=clean_calls[layer][0][0]):
            by_head = args[0].view(len(heads), *clean.shape, len(heads), -1)
            by_head[heads, :, :, heads] = source.view(by_head.shape[1:]).permute(2, 0, 1, 3)

        with projection.register_forward_pre_hook(patch):
            hidden = corrupt_calls[layer][0][0].repeat(len(heads), 1, 1, 1)
            values.append(run_upper_blocks(module, hidden, corrupt_calls, layer))
    return torch.cat(values).numpy()


def edit_last_token(module, tokens, edit, variant_count=1):
    """Run the prompts once, and then one batch of last tokens for each layer on the cached keys and values.

    `edit(layer, output)` returns a block's edited output for `variant_count` copies of each prompt's last token.
    """
    cache = module.base_model(tokens[:, :-1], use_cache=True).past_key_values
    cache.batch_repeat_interleave(variant_count)
    last_tokens = tokens[:, -1:].repeat_interleave(variant_count, dim=0)
    values = []
    for layer, block in enumerate(get_hugging_face_blocks(module)[0]):
        with block.register_forward_hook(lambda _, __, output, layer=layer: edit(layer, output)):
            output = module.base_model(last_tokens, past_key_values=cache)
        cache.crop(-1)
        values.append(compute_last_logit_diff(module, output.last_hidden_state).view(len(tokens), -1).mean(0))
    return torch.cat(values).numpy()


def patch_last_position(module, clean, corrupt):
    """Patch the output of each block at the last position."""
    blocks, final_norm = get_hugging_face_blocks(module)
    sources = [args[0][:, -1:] for args, _ in record_calls(module, [*blocks[1:], final_norm], clean)]
    return edit_last_token(module, corrupt, lambda layer, _: sources[layer])


def steer_last_position(module, tokens, vectors):
    """Add each vector to the output of each block at the last position of one prompt."""
    return edit_last_token(module, tokens, lambda _, output: output + vectors[:, None], len(vectors))
