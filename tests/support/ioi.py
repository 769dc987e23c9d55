"""Model-written prompts of indirect object identification, and the circuit of Wang et al. (2022) for GPT-2."""

from typing import NamedTuple

import numpy as np
import torch

import tl_probing as tlp

HEAD_OUTPUTS = "blocks.*.attn.hook_z"
# Each name is one token, so all prompts of a template have the same length.
NAMES = """
Aaron Adam Alexander Amanda Amy Andrew Anthony Ashley Benjamin Brandon Brian Charles Christina Christopher Daniel David
Elizabeth Emily Eric Heather Jacob James Jason Jennifer Jessica John Jonathan Joseph Joshua Justin Kelly Kevin Kyle
Laura Lauren Lisa Mary Matthew Megan Melissa Michael Michelle Nicole Rachel Rebecca Robert Ryan Samantha Sarah Scott
Stephanie Steven Thomas Timothy Tyler William
""".split()  # noqa: SIM905
TEMPLATES = [
    "Then, {} and {} went to the {place}. {} gave a {item} to",
    "When {} and {} got a {item} at the {place}, {} decided to give it to",
    "While {} and {} were working at the {place}, {} gave a {item} to",
    "After {} and {} went to the {place}, {} gave a {item} to",
    "Then, {} and {} spent the whole day at the {place}. {} gave a {item} to",
    "After the meeting, {} and {} went to the {place}. {} gave a {item} to",
    "Friends {} and {} bought a {item} at the {place}. {} gave it to",
    "Then, {} and {} had a long talk, and afterwards {} said to",
]
PLACES = ["store", "garden", "school", "office", "station", "house", "restaurant", "hospital"]
ITEMS = ["ring", "book", "drink", "snack", "bone", "computer", "necklace", "basketball"]
# The 26 heads, by the token at which they belong to the circuit.
CIRCUIT = {
    "after first subject": [(2, 2), (4, 11)],
    "second subject": [(0, 1), (0, 10), (3, 0), (5, 5), (5, 8), (5, 9), (6, 9)],
    "last": [
        *[(7, 3), (7, 9), (8, 6), (8, 10)],
        *[(9, 6), (9, 9), (10, 0), (10, 7), (11, 10)],
        *[(9, 0), (9, 7), (10, 1), (10, 2), (10, 6), (10, 10), (11, 2), (11, 9)],
    ],
}


class IoiPrompts(NamedTuple):
    """Token ids without BOS, as in the paper. `donors` have three other names in the same template."""

    clean: list[list[int]]
    donors: list[list[int]]
    templates: list[int]
    metric: tlp.LogitDiff
    positions: dict[str, list[int]]


def make_prompts(model, count, seed=0):
    """Return prompts that cycle through the templates and both orders of the first two names."""
    rng = np.random.default_rng(seed)
    prompts = IoiPrompts([], [], [], tlp.LogitDiff([], []), {name: [] for name in CIRCUIT})
    for index in range(count):
        recipient, subject, *others = rng.choice(NAMES, 5, replace=False).tolist()
        template_index = index // 2 % len(TEMPLATES)
        words = {"place": rng.choice(PLACES), "item": rng.choice(ITEMS)}
        clean, donor = (
            model.tokenizer.encode(TEMPLATES[template_index].format(*names, **words), add_special_tokens=False)
            for names in ([recipient, subject, subject] if index % 2 else [subject, recipient, subject], others)
        )
        first, second = torch.tensor(clean).eq(model.to_single_token(f" {subject}")).nonzero()[:, 0].tolist()
        prompts.clean.append(clean)
        prompts.donors.append(donor)
        prompts.templates.append(template_index)
        prompts.metric.correct.append(f" {recipient}")
        prompts.metric.wrong.append(f" {subject}")
        for name, position in zip(CIRCUIT, (first + 1, second, len(clean) - 1), strict=True):
            prompts.positions[name].append(position)
    return prompts


def build_circuit_hooks(model, prompts, means):
    """Return the hooks that mean-ablate every head, except for the circuit's heads at their tokens."""
    outside = sorted(set(np.ndindex(12, 12)) - {*heads for heads in CIRCUIT.values()})
    hooks = tlp.build_hooks(model, means, pos="all", heads=outside)
    for name, heads in CIRCUIT.items():
        pairs = zip(prompts.clean, prompts.positions[name], strict=True)
        other_positions = [np.arange(len(ids)) != position for ids, position in pairs]
        hooks += tlp.build_hooks(model, means, pos=other_positions, heads=heads)
    return hooks
