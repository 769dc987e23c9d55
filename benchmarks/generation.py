"""Steering scored on generated text, against Hugging Face `generate` with all variants batched by hand.

    python benchmarks/generation.py [--cases chats texts]    # SmolLM2-135M-Instruct on the CPU
    python benchmarks/generation.py --gpu [--dtype bfloat16] [--tiny]

The peer has fused attention, generates every variant's reply to every prompt in one batch, and computes their fluency
in one more pass. `--gpu` uses random weights in the shape of Llama-3.1-8B, and needs 45 GB. Greedy text from random
weights in bfloat16 depends on rounding, so only its first tokens and its mean loss must agree. `--tiny` checks that
case on the CPU, and its times mean nothing.
"""

import argparse
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from timing import (
    build_random_llama,
    load_hugging_face_model,
    load_model,
    measure_median_time,
    measure_our_time,
    print_comparison,
)
from transformers import PreTrainedTokenizerFast

import tl_probing as tlp

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
STRENGTHS = (-2, -1, 1, 2)
NEW_TOKEN_COUNT = 24
PROMPTS = {
    "chats": [
        [{"role": "user", "content": question}]
        for question in (
            "What should I cook for dinner tonight?",
            "Describe the town where you would like to live.",
            "How do I get better at running?",
            "Tell me about a book that is worth reading.",
        )
    ],
    "texts": [
        "I went up to my friend after the concert and said",
        "The best thing about living near the sea is",
        "When the meeting finally ended, everyone in the room",
        "My neighbor told me yesterday that her garden",
    ],
}


def score_length(prompts, replies):
    return list(map(len, replies))


def run_sweep(model, prompts, layer, vectors):
    """The first of `vectors` is the real one, and the others are its controls."""
    steering = {f"blocks.{layer}.hook_resid_post": tlp.SteeringVector(vectors[0], vectors[1:], {})}
    options = {"strengths": STRENGTHS, "max_new_tokens": NEW_TOKEN_COUNT, "n_random": 0}
    result = tlp.generation_sweep(model, prompts, steering, scorer=score_length, pos=-1, **options)
    assert result.provenance["path"] == "packed"
    return result.examples["text"].tolist(), result.examples["fluency_loss"].to_numpy()


def run_expert(plain, tokenizer, prompt_ids, layer, vectors):
    """Return the text and the fluency loss of each variant's reply to each prompt."""
    offsets = torch.cat([strength * vectors for strength in STRENGTHS]).to(plain.device, plain.dtype)
    batch = tokenizer.pad({"input_ids": prompt_ids * len(offsets)}, padding_side="left", return_tensors="pt")
    batch = batch.to(plain.device)
    offsets = offsets.repeat_interleave(len(prompt_ids), dim=0)

    def steer(module, args, hidden):
        hidden[:, -1] += offsets

    with plain.model.layers[layer].register_forward_hook(steer):
        options = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
        tokens = plain.generate(**batch, max_new_tokens=NEW_TOKEN_COUNT, do_sample=False, **options)
    new_ids = tokens[:, batch["input_ids"].shape[1] :]
    in_reply = (new_ids == tokenizer.eos_token_id).cumsum(1) == 0
    mask = F.pad(batch["attention_mask"], (0, new_ids.shape[1] - 1), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    options = {"logits_to_keep": new_ids.shape[1], "use_cache": False}
    logits = plain(tokens[:, :-1], attention_mask=mask, position_ids=positions, **options).logits
    losses = [
        F.cross_entropy(part.flatten(0, 1).float(), ids.flatten(), reduction="none").view_as(ids)
        for part, ids in zip(logits.split(32), new_ids.split(32), strict=True)
    ]
    loss = (torch.cat(losses) * in_reply).sum(1) / in_reply.sum(1)
    rows = zip(new_ids.tolist(), in_reply.sum(1).tolist(), strict=True)
    texts = tokenizer.batch_decode([row[:length] for row, length in rows], clean_up_tokenization_spaces=False)
    score_length(prompt_ids, texts)
    return texts, loss.cpu().numpy()


def run_loop_variant(model, prompts, layer, vector):
    """Generate one variant's replies with a hook and the bridge's `generate`. A loop does this for each variant."""

    def steer(hidden, hook):
        hidden[:, -1] += vector

    with model.hooks([(f"blocks.{layer}.hook_resid_post", steer)]):
        return model.generate(prompts, max_new_tokens=NEW_TOKEN_COUNT, do_sample=False, verbose=False)


def make_vectors(count, width, norm):
    return norm * F.normalize(torch.randn(count, width, generator=torch.Generator().manual_seed(0)))


def compare(name, model, plain, prompts, vectors):
    layer = model.cfg.n_layers // 2
    tokens = tlp.tokenize(model, prompts)
    prompt_ids = [row[mask != 0].tolist() for row, mask in zip(tokens, tokens.attention_mask, strict=True)]
    seconds, default_kernel_seconds, (texts, loss) = measure_our_time(
        partial(run_sweep, model, prompts, layer, vectors)
    )
    expert = partial(run_expert, plain, model.tokenizer, prompt_ids, layer, vectors)
    peer_seconds, (expected_texts, expected_loss) = measure_median_time(expert)
    pairs = [(text.split(), expected.split()) for text, expected in zip(texts, expected_texts, strict=True)]
    is_equal = np.array([words == expected for words, expected in pairs])
    name = f"{name}: {len(STRENGTHS) * len(vectors)} variants x {len(prompts)} x {tokens.shape[1]} tokens"
    agreement = f"{is_equal.sum()} of {len(texts)} replies equal, {len(set(texts))} distinct"
    print_comparison(name, peer_seconds, seconds, default_kernel_seconds, agreement)
    # The shortest prompt's length avoids padding, and favors the loop, as does omitting the fluency pass.
    unpadded = torch.tensor([ids[: min(map(len, prompt_ids))] for ids in prompt_ids], device=plain.device)
    vector = vectors[0].to(plain.device, plain.dtype)
    variant_seconds, _ = measure_median_time(partial(run_loop_variant, model, unpadded, layer, vector))
    loop_seconds = variant_seconds * len(STRENGTHS) * len(vectors)
    print_comparison("The same, loop", loop_seconds, seconds, default_kernel_seconds, "one variant timed")
    if plain.dtype == torch.float32:
        assert is_equal.mean() > 0.95
        np.testing.assert_allclose(loss[is_equal], expected_loss[is_equal], atol=1e-3)
    else:
        assert np.mean([words[:1] == expected[:1] for words, expected in pairs]) > 0.5
        assert abs(np.nanmean(loss) - np.nanmean(expected_loss)) < 0.2


def benchmark_cpu(cases):
    model, plain = load_model(MODEL_NAME), load_hugging_face_model(MODEL_NAME)
    # At this norm nearly all replies differ, so that they share few tokens.
    vectors = make_vectors(6, model.cfg.d_model, norm=100)
    for case in cases:
        compare(case.capitalize(), model, plain, PROMPTS[case], vectors)


def build_word_tokenizer(vocabulary_size):
    """Return a tokenizer in which each token is one word, so that no download is needed."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(vocabulary_size)}, "w2"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special_tokens = {"bos_token": "w0", "eos_token": "w1", "pad_token": "w2"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special_tokens)


def benchmark_gpu(is_tiny, dtype):
    from transformer_lens.model_bridge.sources._bridge_builder import build_bridge_from_module

    module, plain = (
        build_random_llama(attention, is_tiny, dtype, bos_token_id=0, eos_token_id=1) for attention in ("eager", "sdpa")
    )
    model = build_bridge_from_module(module, "LlamaForCausalLM", hf_config=module.config).eval()
    model.tokenizer = build_word_tokenizer(module.config.vocab_size)
    generator = torch.Generator().manual_seed(0)
    # The CPU cases' size; then a real vector with 19 controls, on short and on long prompts.
    for vector_count, prompt_count, length in [(2, 2, 10)] if is_tiny else [(6, 4, 40), (20, 16, 40), (20, 4, 400)]:
        prompts = torch.randint(10, model.cfg.d_vocab, (prompt_count, length), generator=generator)
        hidden = plain.model(prompts[:1].to(plain.device), output_hidden_states=True).hidden_states
        norm = hidden[len(hidden) // 2][0, -1].norm().item() / 4
        compare("Llama", model, plain, prompts, make_vectors(vector_count, model.cfg.d_model, norm))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--cases", nargs="+", choices=PROMPTS, default=list(PROMPTS))
    parser.add_argument("--gpu", action="store_true", help="run the cases in the shape of Llama-3.1-8B instead")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--tiny", action="store_true", help="check the GPU cases with a small model on the CPU")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    if arguments.gpu or arguments.tiny:
        print("CPU" if arguments.tiny else torch.cuda.get_device_name())
        benchmark_gpu(arguments.tiny, torch.float32 if arguments.tiny else getattr(torch, arguments.dtype))
    else:
        benchmark_cpu(arguments.cases)
