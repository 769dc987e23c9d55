"""The verdict on an erasure at one site, and the sentences that state what it does and does not show."""

from typing import Literal

import pandas as pd

from tl_probing.experiments.erasure.behavior import CONTROLS
from tl_probing.experiments.erasure.data import TARGET_PROPERTY
from tl_probing.experiments.erasure.methods import get_display_name
from tl_probing.experiments.interventions.controlled.comparison import OUTDATED_RESULT
from tl_probing.results.result import format_estimate
from tl_probing.results.verdicts import CANNOT_TELL, Verdict, decide_verdict

type Direction = Literal[-1, 0, 1]

RUN_COLUMNS = ["site", "method", "seed", "held_out"]
TESTED_CONDITIONS = (*CONTROLS, "permuted")
DIRECTION_BY_EXPECTED_CHANGE: dict[str, Direction] = {"increase": 1, "decrease": -1, "either": 0}
_CONTROL_NAMES = {"random": "random-projection", "shuffled": "shuffled-label", "permuted": "permuted-restoration"}


def decide_erasure_verdict(
    run: pd.Series, effects: pd.DataFrame, label_probes: pd.DataFrame, direction: Direction
) -> Verdict:
    """Decide on one run, given its rows of the effects table and of the probes table for the label."""
    p_values = dict(zip(effects["condition"], effects["p_adjusted"], strict=True))
    verdict = decide_verdict(
        run["ci_low"],
        run["ci_high"],
        direction=direction,
        p_values={_CONTROL_NAMES.get(name, name): p_values[name] for name in TESTED_CONDITIONS},
    )
    linear = label_probes[label_probes["probe"] == "linear"].iloc[0]
    if verdict.label != CANNOT_TELL and not linear["decodable_before"]:
        accuracy = _format_accuracy(linear, "before")
        return Verdict(CANNOT_TELL, f"even before erasure a linear probe scores only {accuracy}")
    return verdict


def format_conclusion(
    runs: pd.DataFrame, effects: pd.DataFrame, probes: pd.DataFrame, metric_name: str, direction: Direction
) -> str:
    """Describe the first of a site's `runs`. No claim is made unless the other runs agree with it."""
    run = runs.iloc[0]
    run_key = runs[RUN_COLUMNS].head(1)
    label_probes = run_key.merge(probes[probes["property"] == TARGET_PROPERTY])
    change = format_estimate(run["change"], run["ci_low"], run["ci_high"], "+.3g")
    evidence = f"Erasure by {get_display_name(run['method'])} changes the {metric_name} by {change}"
    subject = f"at {run['site']}"
    if "verdict" not in runs:
        return f"{OUTDATED_RESULT.format_opening(subject)} {evidence}."
    verdict = decide_erasure_verdict(run, run_key.merge(effects), label_probes, direction)
    effect_count = int(runs["exceeds_controls"].sum())
    if 0 < effect_count < len(runs):
        reason = f"the methods, seeds or held-out sets disagree, with an effect in {effect_count} of {len(runs)} runs"
        verdict = Verdict(CANNOT_TELL, reason)
    elif len(runs) > 1:
        subject += f" (as in {(runs['verdict'] == verdict.label).sum()} of {len(runs)} runs)"
    text = (
        f"{verdict.format_opening(subject)} {evidence}. The change is {run['restored']:+.3g} with the label restored, "
        f"and {run['permuted']:+.3g} with a permuted label restored."
    )
    return text if verdict.label == CANNOT_TELL else f"{text} {_format_interpretation(verdict, label_probes)}."


def _format_interpretation(verdict: Verdict, label_probes: pd.DataFrame) -> str:
    if verdict.is_effect:
        return (
            "At this site the model relies on the directions that encode the label, possibly for a correlated feature"
        )
    no_evidence = "There is no evidence that the model uses the label at this site, but that does not rule it out"
    if len(decoding_probes := label_probes[label_probes["decodable_after"]]):
        probe = decoding_probes.iloc[0]
        name = "linear probe" if probe["probe"] == "linear" else probe["probe"]
        return f"{no_evidence}: a retrained {name} still scores {_format_accuracy(probe, 'after')}"
    return f"{no_evidence}: it may read the label at other sites or tokens, or for other behaviors"


def _format_accuracy(probe: pd.Series, stage: str) -> str:
    return f"{probe[stage]:.0%} against a majority baseline of {probe['majority']:.0%}"
