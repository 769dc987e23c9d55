import math

import pytest

from tl_probing.results.verdicts import CANNOT_TELL, EFFECT, NO_CLEAR_EFFECT, decide_verdict


@pytest.mark.parametrize(
    ("bounds", "options", "label", "reason"),
    [
        ((1, 2), {}, EFFECT, "excludes zero"),
        ((-2, -1), {"direction": -1}, EFFECT, "excludes zero"),
        ((-2, -1), {"direction": 0}, EFFECT, "excludes zero"),
        ((1, 2), {"p_values": {"random": 0.05}, "draw_count": 19}, EFFECT, "beats the random control"),
        ((0, 0), {}, NO_CLEAR_EFFECT, "includes zero"),
        ((-1, 2), {"p_values": {"random": 0.01}}, NO_CLEAR_EFFECT, "includes zero"),
        ((-1, 2), {"comparison_count": 12}, NO_CLEAR_EFFECT, "adjusted for 12 comparisons"),
        ((-2, -1), {}, NO_CLEAR_EFFECT, "opposite"),
        ((1, 2), {"direction": -1}, NO_CLEAR_EFFECT, "opposite"),
        ((1, 2), {"p_values": {"random": 0.025, "shuffled": 0.075}}, NO_CLEAR_EFFECT, "not beat the shuffled"),
        ((math.nan, math.nan), {}, CANNOT_TELL, "at least 2 groups"),
        ((1, 2), {"p_values": {"random": 1 / 19}, "draw_count": 18}, CANNOT_TELL, "at least 19 control draws"),
        ((1, 2), {"p_values": {"random": math.nan}}, CANNOT_TELL, "random control has no p-value"),
    ],
)
def test_verdict_requires_the_interval_the_direction_and_every_control(bounds, options, label, reason):
    verdict = decide_verdict(*bounds, **options)
    assert (verdict.label, verdict.is_effect) == (label, label == EFFECT)
    assert reason in verdict.reason


def test_opening_states_the_verdict_first():
    opening = decide_verdict(math.nan, math.nan).format_opening("of the edit")
    assert opening.startswith("Cannot tell whether there is an effect of the edit: ")
    assert (
        decide_verdict(-1, 1).format_opening("of the edit")
        == "No clear effect of the edit: the interval includes zero."
    )
