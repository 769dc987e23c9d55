"""The rule that decides whether a result may claim an effect."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

SIGNIFICANCE_LEVEL = 0.05
EFFECT, NO_CLEAR_EFFECT, CANNOT_TELL = "effect", "no clear effect", "cannot tell"


@dataclass(frozen=True)
class Verdict:
    """A conclusion and its reason.

    Attributes:
        label: `EFFECT`, `NO_CLEAR_EFFECT` or `CANNOT_TELL`.
        reason: A lowercase clause without a final period.
    """

    label: str
    reason: str

    @property
    def is_effect(self) -> bool:
        return self.label == EFFECT

    def format_label(self, subject: str = "") -> str:
        """Return the label as a lowercase clause. `subject` follows it, as in "of the edit on the loss"."""
        if subject and self.label == CANNOT_TELL:
            subject = f"whether there is an effect {subject}"
        return f"{self.label} {subject}" if subject else self.label

    def format_opening(self, subject: str = "") -> str:
        """Return the first sentence of a summary: the label, its `subject` and the reason."""
        label = self.format_label(subject)
        return f"{label[0].upper()}{label[1:]}: {self.reason}."


def decide_verdict(
    low: float,
    high: float,
    *,
    direction: Literal[-1, 0, 1] = 1,
    p_values: Mapping[str, float] | None = None,
    draw_count: int | None = None,
    comparison_count: int = 1,
) -> Verdict:
    """Claim an effect only if its interval excludes zero in the expected direction and it beats every control.

    Args:
        low: The lower bound of the effect, where zero is no effect.
        high: Its upper bound.
        direction: The expected sign of the effect, or 0 for either.
        p_values: The adjusted p-value against each control, by the control's name.
        draw_count: The smallest number of draws of any control.
        comparison_count: The `comparison_count` with which the bounds were computed, for the reason to state.
    """
    p_values = p_values or {}
    interval = "the interval" + (f", adjusted for {comparison_count:,} comparisons," if comparison_count > 1 else "")
    if math.isnan(low) or math.isnan(high):
        return Verdict(CANNOT_TELL, "there is no interval, which requires finite values from at least 2 groups")
    if low <= 0 <= high:
        return Verdict(NO_CLEAR_EFFECT, f"{interval} includes zero")
    if direction * low < 0:
        return Verdict(NO_CLEAR_EFFECT, f"{interval} excludes zero in the direction opposite to the expected one")
    if p_values and draw_count is not None and 1 / (1 + draw_count) > SIGNIFICANCE_LEVEL:
        required_count = math.ceil(1 / SIGNIFICANCE_LEVEL) - 1
        return Verdict(
            CANNOT_TELL,
            f"{interval} excludes zero, but p = {SIGNIFICANCE_LEVEL} requires at least {required_count} control draws, "
            f"not {draw_count}",
        )
    if unbeaten := {name: p_value for name, p_value in p_values.items() if p_value > SIGNIFICANCE_LEVEL}:
        return Verdict(
            NO_CLEAR_EFFECT,
            f"{interval} excludes zero, but the effect does not beat {_format_controls(unbeaten, 'or')}",
        )
    if missing := [name for name, p_value in p_values.items() if math.isnan(p_value)]:
        return Verdict(CANNOT_TELL, f"{interval} excludes zero, but the {missing[0]} control has no p-value")
    controls = f", and the effect beats {_format_controls(p_values, 'and')}" if p_values else ""
    return Verdict(EFFECT, f"{interval} excludes zero{controls}")


def get_opening(summary: str) -> str:
    """Return the first sentence of a summary, which states its verdict."""
    return re.split(r"(?<=[.?])\s+(?=[A-Z])", summary, maxsplit=1)[0]


def _format_controls(p_values: Mapping[str, float], conjunction: str) -> str:
    controls = (f"the {name} control (adjusted p = {p_value:.2g})" for name, p_value in p_values.items())
    return f" {conjunction} ".join(controls)
