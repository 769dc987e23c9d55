"""Tiny models whose tokenizer knows the task's words, with random weights or a planted predictor."""

import torch
from transformers import AutoTokenizer

from tests.support import tiny_models
from tl_probing.graphs.task.vocabulary import FALLBACK_WORDS, PARK_WORDS


def build_graph_model(kind, family, tokenizer, tokenizer_directory, seed=0):
    tokenizer.add_tokens([f" {word}" for word in f"{PARK_WORDS} {FALLBACK_WORDS}".split()[:40]])
    tokenizer.save_pretrained(tokenizer_directory)
    return tiny_models.build_tiny_model(kind, family, AutoTokenizer.from_pretrained(tokenizer_directory), seed)


def plant_predictor(model, task, predict_logits, scale=10):
    """Hook `model` to write `predict_logits(words)`, of shape [pos, word], to its first block's output.

    The logits are read from the same dimensions after the last block, so the blocks between them add noise, and edits
    of the residual stream take effect.
    """
    token_ids = torch.from_numpy(task.token_ids)
    word_count = len(token_ids)
    recorded = {}

    def record_words(embeddings, hook):
        distances, recorded["words"] = (embeddings[:, :, None] - model.W_E[token_ids]).norm(dim=-1).min(-1)
        recorded["is_word"] = distances < 1e-4

    def write_logits(residual, hook):
        residual = residual.clone()
        for row, words, is_word in zip(residual, recorded["words"], recorded["is_word"], strict=True):
            if is_word.any():
                logits = predict_logits(words[is_word].numpy(), word_count)
                row[is_word, :word_count] = scale * torch.from_numpy(logits).float()
        return residual

    def read_logits(module, inputs, logits):
        logits = torch.full_like(logits, -30)
        logits[..., token_ids] = recorded["residual"][..., :word_count] / scale
        return logits

    model.add_hook("hook_embed", record_words)
    model.add_hook("blocks.0.hook_resid_post", write_logits)
    model.ln_final.register_forward_pre_hook(lambda module, inputs: recorded.update(residual=inputs[0]))
    model.unembed.register_forward_hook(read_logits)
    return model
