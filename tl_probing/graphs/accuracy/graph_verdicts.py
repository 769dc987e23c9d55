"""One verdict from those of several graphs."""

from collections.abc import Mapping

from tl_probing.results.verdicts import CANNOT_TELL, EFFECT, NO_CLEAR_EFFECT, Verdict


def combine_verdicts(verdicts: Mapping[str, Verdict]) -> Verdict:
    """Claim an effect if any of `verdicts` does, so each must already be adjusted for their number.

    The reason names the keys of `verdicts`, with those that show an effect first.
    """
    precedence = [EFFECT, CANNOT_TELL, NO_CLEAR_EFFECT]
    ordered = sorted(dict.fromkeys(verdicts.values()), key=lambda verdict: precedence.index(verdict.label))
    clauses = [
        f"for {' and '.join(name for name in verdicts if verdicts[name] == verdict)}, {verdict.reason}"
        for verdict in ordered
    ]
    return Verdict(ordered[0].label, "; ".join(clauses))
