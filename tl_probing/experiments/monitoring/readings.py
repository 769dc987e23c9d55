"""`Readings`: a monitor's token scores, as a table and as highlighted text."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from tl_probing.artifacts.saveable import Saveable
lazy from tl_probing.results.report import render_template

_MAX_DISPLAYED_TEXTS = 50


class TextSegment(NamedTuple):
    """A substring, and its token's row of `Readings.table` if the token was scored."""

    text: str
    token: Any = None


@dataclass(eq=False, repr=False)
class Readings(Saveable, kind="monitor readings"):
    """A monitor's scores for the tokens that its hook selected.

    Attributes:
        table: A row for each token: example, position, text, generated, score (the probe's uncalibrated log-odds),
            probability, flagged, unfamiliar, and the token's character span, start and end.
        texts: Each example's prompt, followed by its generated text.
        monitor: A description of the monitor.
    """

    table: pd.DataFrame
    texts: list[str]
    monitor: str

    @property
    def by_text(self) -> pd.DataFrame:
        """A row for each example with a scored token: its last token's scores, and aggregates over its tokens."""
        tokens = self.table.groupby("example")
        last = tokens.tail(1).set_index("example")[["position", "score", "probability", "flagged", "unfamiliar"]]
        aggregates = tokens.agg(
            max_probability=("probability", "max"), flagged_tokens=("flagged", "sum"), tokens=("flagged", "size")
        )
        table = last.join(aggregates).reset_index()
        table.insert(1, "text", [self.texts[example] for example in table["example"]])
        return table

    def pieces(self, example: int) -> list[TextSegment]:
        """Split an example's text at its scored tokens.

        Args:
            example: An index into `texts`.

        Returns:
            `(text, token)` pairs, where `token` is a row of `table`, or None for text that was not scored. A
            character that spans several tokens has the last of them.
        """
        text = self.texts[example]
        offset = 0
        segments: list[TextSegment] = []
        for token in self.table[self.table["example"] == example].itertuples():
            if token.end > offset:
                start = max(token.start, offset)
                segments += [TextSegment(text[offset:start]), TextSegment(text[start : token.end], token)]
                offset = token.end
            elif token.end > token.start:
                segments[-1] = TextSegment(segments[-1].text, token)
            else:
                segments.append(TextSegment("\N{WHITE SQUARE}", token))
        return [segment for segment in (*segments, TextSegment(text[offset:])) if segment.text]

    def __repr__(self) -> str:
        table = self.table.drop(columns=["start", "end"]).assign(text=self.table["text"].map(repr))
        return f"{self.monitor}\n\n{table.to_string(index=False, float_format='{:.3f}'.format, max_rows=40)}"

    def _repr_html_(self) -> str:
        segments = [self.pieces(example) for example in range(min(len(self.texts), _MAX_DISPLAYED_TEXTS))]
        return render_template("readings.html", readings=self, shown=segments)
