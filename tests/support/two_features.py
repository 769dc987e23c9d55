"""A synthetic language whose words have two features, "tone" and "shape", and a model that uses only the tone."""

import numpy as np
import torch

import tl_probing as tlp
from tests.support.tiny_models import WIDTH

WORD_COUNT = 90
CLASS_COUNT = 3


def build_lexicon(tokenizer):
    """Return the ids of single-token words, and each word's tone and shape."""
    words = {token_id: tokenizer.decode([token_id]) for token_id in range(len(tokenizer))}
    single_token_ids = [
        token_id
        for token_id, word in words.items()
        if word[:1] == " " and word[1:].isalpha() and tokenizer.encode(word, add_special_tokens=False) == [token_id]
    ]
    indices = np.arange(WORD_COUNT)
    return np.array(single_token_ids[:WORD_COUNT]), indices % CLASS_COUNT, indices // CLASS_COUNT % CLASS_COUNT


@torch.no_grad()
def build_two_feature_model(build, kind, noise=0.1):
    """Build a model with identity blocks, whose embedding encodes both features and whose unembedding reads tone."""
    model = build(**({"tie_word_embeddings": False} if kind == "bridge" else {}))
    ids, tone, shape = build_lexicon(model.tokenizer)
    for weight in (*model.blocks.parameters(), *model.unembed.parameters(), *model.pos_embed.parameters()):
        weight.zero_()
    for weight, value in zip(model.ln_final.parameters(), (1, 0), strict=True):
        weight.fill_(value)
    generator = torch.Generator().manual_seed(0)
    codes = torch.eye(CLASS_COUNT) - 1 / CLASS_COUNT
    embedding = noise * torch.randn(model.embed.W_E.shape, generator=generator)
    model.pos_embed.W_pos[:, 6:] = 0.3 * torch.randn(model.cfg.n_ctx, WIDTH - 6, generator=generator)
    embedding[ids, :3] += 2 * codes[tone]
    embedding[ids, 3:6] += 2 * codes[shape]
    # A large constant makes the final norm's scale independent of the other dimensions.
    embedding[:, -2:] += torch.tensor([40.0, -40.0])
    model.embed.W_E.copy_(embedding)
    model.unembed.W_U[:3, ids] = 15 * codes[tone].T
    return model


def sample_sentences(model, sentence_count, label, seed=0):
    """Sample sentences in which a word usually has the previous word's tone. Both features are columns of `rows`."""
    ids, tone, shape = build_lexicon(model.tokenizer)
    rng = np.random.default_rng(seed)
    word_sequences = []
    for length in rng.integers(4, 10, size=sentence_count):
        words = [rng.integers(WORD_COUNT)]
        while len(words) < length:
            words.append(rng.choice(np.flatnonzero((tone == tone[words[-1]]) | (rng.random() < 0.1))))
        word_sequences.append(words)
    texts = [["So", *(model.tokenizer.decode([ids[word]]).strip() for word in words)] for words in word_sequences]
    examples = tlp.Examples.from_words(texts)
    word_indices = np.concatenate(word_sequences)
    rows = (
        examples.rows.query("start > 0")
        .assign(tone=tone[word_indices], shape=shape[word_indices])
        .reset_index(drop=True)
    )
    return tlp.Examples(examples.texts, rows.assign(label=rows[label]))
