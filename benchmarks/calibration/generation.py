"""Calibration of the verdicts of `generation_sweep` and of its `select_best`.

Scores are simulated, and the package's own tables, selection and verdicts run on them. An edit either leaves a reply
as it was, or replaces it by another from that prompt's distribution. Any direction, real or random, also shifts the
score a little, in proportion to the strength.
"""

from itertools import product

import numpy as np
import pandas as pd

import tl_probing as tlp
from benchmarks.calibration.harness import FALSE_POSITIVES, POWER, measure_rate
from tl_probing.experiments.controls import DEFAULT_DRAW_COUNT
from tl_probing.experiments.interventions.generation.tables import build_generation_tables
from tl_probing.results.verdicts import EFFECT

SITES = [f"blocks.{layer}.hook_resid_post" for layer in range(3)]
STRENGTHS = (1.0, 2.0)
PROMPT_COUNTS = (12, 40)
RUN_COUNT = 100
DRAWS = [("real", 0), *(("random", draw) for draw in range(DEFAULT_DRAW_COUNT))]
RUNS = pd.DataFrame(
    [(*cell, *draw) for cell in product(SITES, STRENGTHS) for draw in DRAWS],
    columns=["site", "strength", "condition", "draw"],
)


def simulate_sweep(rng, prompt_count, is_binary, effect):
    """Return a result in which the real vector at the first site adds `effect * strength` to the latent score."""
    strengths = RUNS["strength"].to_numpy()[:, None]
    directions = 0.15 * rng.normal(size=(len(SITES), 1, len(DRAWS)))
    directions[0, 0, 0] += effect
    shifts = np.repeat(directions, len(STRENGTHS), axis=1).reshape(-1, 1) * strengths
    prompt_means = rng.normal(size=prompt_count) - 1
    baseline = prompt_means + rng.normal(size=prompt_count)
    is_changed = (rng.random((len(RUNS), prompt_count)) < 0.4 * strengths) | (np.abs(shifts) > 1)
    latent = np.where(is_changed, prompt_means + shifts + rng.normal(size=is_changed.shape), baseline)
    scores = np.concatenate([baseline, latent.ravel()])
    scores = (scores > 0).astype(float) if is_binary else scores
    fluency = {"text": "", "token_count": 1, "fluency_loss": 1.0, "repetition": 0.0}
    prompts = pd.DataFrame({"example": range(prompt_count), "group": range(prompt_count), **fluency})
    examples = RUNS.loc[RUNS.index.repeat(prompt_count)].reset_index(drop=True)
    examples = examples.assign(example=np.tile(prompts["example"], len(RUNS)), **fluency)
    return tlp.GenerationSweep(**build_generation_tables(examples, prompts, scores), provenance={}, scorer_prompts=[])


def simulate_claims(rng, prompt_count, is_binary, effect):
    """Return whether the sweep claims an effect in any cell, and whether the held-out selection does."""
    result = simulate_sweep(rng, prompt_count, is_binary, effect)
    held_out = result.select_best().table.query("metric == 'score'")
    return (result.table["verdict"] == EFFECT).any(), (held_out["verdict"] == EFFECT).any()


def measure_rows():
    rng = np.random.default_rng(0)
    counts = " and ".join(map(str, PROMPT_COUNTS))
    for is_binary, effect in product((False, True), (0, 1.5)):
        claims = np.array(
            [[simulate_claims(rng, count, is_binary, effect) for _ in range(RUN_COUNT)] for count in PROMPT_COUNTS]
        )
        scenario = (
            f"{'0/1' if is_binary else 'Continuous'} scores, 6 cells, {counts} prompts, "
            f"{f'a shift of {effect} SD per unit of strength' if effect else 'an arbitrary vector'}"
        )
        for index, statistic in enumerate(("`generation_sweep` verdict", "Its `select_best` verdict")):
            yield measure_rate(statistic, scenario, POWER if effect else FALSE_POSITIVES, claims[..., index])
