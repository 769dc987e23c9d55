"""The result of a generation sweep."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from tl_probing.artifacts.distributed import alone, is_main_process
from tl_probing.artifacts.provenance import Provenance
from tl_probing.experiments.interventions.controlled.selection import Constraints, select_best
from tl_probing.experiments.interventions.controlled.selection_result import BestVariant
from tl_probing.experiments.interventions.controlled.summary import (
    describe_reported_change,
    format_change,
    select_reported_row,
)
from tl_probing.experiments.interventions.generation.scoring import (
    NGRAM_LENGTH,
    ReplyScorer,
    require_callable_scorer,
    score_replies,
)
from tl_probing.experiments.interventions.generation.tables import (
    FLUENCY_CHANGE_COLUMNS,
    PROMPTING,
    build_generation_tables,
    get_cell_columns,
)
from tl_probing.results.result import Result, format_estimate
from tl_probing.results.verdicts import CANNOT_TELL, Verdict
lazy from tl_probing.experiments.interventions.generation.plot import plot_generation_sweep
lazy from tl_probing.results.figures import UserAxes
lazy from tl_probing.results.report import render_section, render_template

# The column that holds each metric of `select_best`.
_METRIC_COLUMNS = {"score": "value", "fluency_loss": "fluency_loss", "repetition": "repetition"}
_MAX_DISPLAYED_PROMPTS = 100


class ReplyTable(pd.DataFrame):
    """A table of texts, which a notebook displays in full and with their line breaks."""

    @property
    def _constructor(self) -> type[ReplyTable]:
        return ReplyTable

    def _repr_html_(self) -> str:
        rows = self.head(_MAX_DISPLAYED_PROMPTS).reset_index(allow_duplicates=True)
        return render_template("replies.html", header=list(rows), rows=rows.to_numpy().tolist(), row_count=len(self))


@dataclass(eq=False, repr=False)
class GenerationSweep(Result, kind="generation sweep"):
    """The result of `generation_sweep`. For named lists of hooks, `variant` replaces the `site` column.

    Attributes:
        table: A row for each site, strength and condition: "real", a kind of control, or "prompting". `value` is the
            mean score and `change` its difference from the unedited reply's, each with a 95% interval over prompts;
            a control's are averaged over its draws. `fluency_loss`, `repetition` and `empty_fraction` are means over
            the replies, and `fluency_change` is relative to the unedited replies. The p-values and the `verdict`
            are those of `EditSweep`, and concern the score only.
        examples: A row for each draw and prompt, with the reply's `text`, `token_count`, `fluency_loss` (NaN if it is
            empty) and `repetition`, its score `value`, the unedited reply's score `baseline`, and their `change`.
        provenance: The model and the settings.
        draws: The means of each draw.
        prompts: The prompts by example, each with the columns of `examples` for its unedited reply.
        scorer_prompts: The prompts as a scorer receives them.
    """

    title = "Does the edit change the replies more than its controls?"
    definitions: ClassVar[Mapping[str, str]] = {
        "Fluency loss": "The unedited model's mean loss on a reply's tokens, in nats. A change of topic raises it too.",
        "Repetition": f"The fraction of a reply's {NGRAM_LENGTH}-token sequences that occurred earlier in it.",
    }

    draws: pd.DataFrame
    prompts: pd.DataFrame
    scorer_prompts: list[Any]

    @classmethod
    def _from_replies(
        cls,
        scorer: ReplyScorer,
        examples: pd.DataFrame,
        prompts: pd.DataFrame,
        scorer_prompts: list[Any],
        provenance: Provenance,
        *,
        saves_on_failure: bool,
    ) -> Self:
        """Score the replies, and build the result."""
        replies = pd.concat([prompts[["example", "text"]], examples[["example", "text"]]])
        provenance = provenance | {"scorer": getattr(scorer, "__name__", type(scorer).__name__)}

        def build_result(scores: np.ndarray) -> Any:
            tables = build_generation_tables(examples, prompts, scores)
            return cls(**tables, provenance=provenance, scorer_prompts=scorer_prompts)

        try:
            scores = score_replies(scorer, scorer_prompts, replies["example"].to_numpy(), replies["text"].tolist())
        except BaseException as error:
            # An uncaught exception ends a script, so only a file preserves the text.
            if saves_on_failure and is_main_process():
                path = Path(tempfile.mkdtemp(prefix="tl_probing_")) / "replies"
                with alone():
                    build_result(np.full(len(replies), np.nan)).save(path)
                error.add_note(
                    f"The generated replies are saved. To score them: tlp.load({str(path)!r}).rescore(scorer)"
                )
            raise
        return build_result(scores)

    def rescore(self, scorer: ReplyScorer) -> Self:
        """Score the same replies with another scorer. The model is not needed.

        Args:
            scorer: As for `generation_sweep`.

        Returns:
            A new result.

        Raises:
            ValueError: If `scorer` does not return one number for each reply.
        """
        require_callable_scorer(scorer)
        return self._from_replies(
            scorer, self.examples, self.prompts, self.scorer_prompts, self.provenance, saves_on_failure=False
        )

    def select_best(
        self,
        metric: str = "score",
        *,
        constraints: Constraints | None = None,
        maximize: bool = True,
        selection_fraction: float = 0.5,
        seed: int = 0,
    ) -> BestVariant:
        """Select the best site and strength on some groups of prompts, and evaluate them on the others.

        Each control draw undergoes the same selection, so the best of many arbitrary edits is not an effect.

        Args:
            metric: What to optimize: "score", "fluency_loss" or "repetition".
            constraints: For any of those, an upper limit on the mean, or `(lower, upper)` with None for no limit.
            maximize: Select the largest increase of `metric`. If false, select the largest decrease.
            selection_fraction: The fraction of the groups on which to select.
            seed: The random seed of the split.

        Returns:
            A result whose `choice` has the site and the strength, and whose `table` holds their held-out values.

        Raises:
            ValueError: If a name is not one of those above, there are fewer than 2 groups, or no candidate satisfies
                the constraints.
        """
        swept = self.examples[self.examples["condition"] != PROMPTING]
        tables = [
            swept[get_cell_columns(swept)].assign(
                metric=name,
                **swept[["condition", "draw", "example"]],
                value=swept[column],
                baseline=self.prompts[column].to_numpy()[swept["example"]],
            )
            for name, column in _METRIC_COLUMNS.items()
        ]
        return select_best(
            pd.concat(tables, ignore_index=True),
            self.prompts,
            self.provenance,
            metric,
            constraints=constraints,
            maximize=maximize,
            selection_fraction=selection_fraction,
            seed=seed,
        )

    def compare_replies(
        self, *, site: str | None = None, variant: str | None = None, strength: float | None = None
    ) -> pd.DataFrame:
        """Return replies side by side, as in `result.compare_replies(**best.choice)`.

        Args:
            site: The site to show, in a sweep of sites. By default, all.
            variant: The variant to show, in a sweep of named hooks. By default, all.
            strength: The strength to show. By default, all but 0.

        Returns:
            A row for each prompt, and a column for the prompt, its unedited reply, each selected cell's reply and any
            prompting baseline's. For one cell, the first draw of each control has a column too.

        Raises:
            ValueError: If a key or its value is not in the sweep.
        """
        columns = get_cell_columns(self.examples)
        replies = self.examples[self.examples["draw"] == 0]
        is_prompting = replies["condition"] == PROMPTING
        is_selected = ~is_prompting
        for name, value in {"site": site, "variant": variant, "strength": strength}.items():
            if value is None:
                continue
            if name not in columns:
                raise ValueError(f"compare_replies takes the keys {columns}, got {name!r}.")
            if not (replies[name] == value).any():
                raise ValueError(f"{name} must be one of {replies[name].dropna().unique().tolist()}, got {value!r}.")
            is_selected &= replies[name] == value
        if (is_edited := is_selected & (replies["strength"] != 0)).any():
            is_selected = is_edited
        has_one_cell = len(replies[is_selected].drop_duplicates(columns)) == 1
        is_selected &= has_one_cell | (replies["condition"] == "real")
        texts = {
            "prompt": [prompt if isinstance(prompt, str) else _format_chat(prompt) for prompt in self.scorer_prompts],
            "unedited": self.prompts["text"].tolist(),
        }
        runs = replies[is_selected | is_prompting].groupby([*columns, "condition"], sort=False, dropna=False)
        for (name, strength, condition), rows in runs:
            texts[f"{name}, strength {strength:g}" if condition == "real" else condition] = rows["text"].tolist()
        return ReplyTable(texts).rename_axis("example")

    def summary(self) -> str:
        """State the verdict, the largest change in the score, and the fluency of those replies.

        Returns:
            A few sentences of plain text.
        """
        if (reported := self._select_reported_row()) is None:
            return Verdict(CANNOT_TELL, "the replies have no scores, which `rescore` computes").format_opening()
        row, verdict = reported
        sentences = [verdict.format_opening(), describe_reported_change(row, self.table, self.draws, "score")]
        if row["change"] != 0:
            sentences.append(self._describe_fluency(row))
        for _, prompting in self.table[self.table["condition"] == PROMPTING].iterrows():
            sentences.append(f"Prompting changes the score by {format_change(prompting)}.")
        if missing_count := int(self.examples["change"].isna().sum()):
            sentences.append(
                f"The changes omit {missing_count} of {len(self.examples)} replies, because the scorer returned NaN "
                "for them or for their unedited reply."
            )
        return " ".join(sentences)

    def plot(self, ax: UserAxes = None) -> Figure:
        """Plot the change in the score and in the fluency loss, over the central 95% of each control's draws.

        The x axis shows the sites or the strengths, whichever has more values. A control's band pools the other.

        Args:
            ax: Two matplotlib axes: for the score, and for the fluency loss. Or one, for the score. Defaults to a new
                figure.

        Returns:
            The figure.
        """
        return plot_generation_sweep(self.table, self.draws, ax)

    def details(self) -> dict[str, pd.DataFrame]:
        """Return the replies of the cell that the summary describes.

        Returns:
            The table from `compare_replies`, by heading.
        """
        reported = self._select_reported_row()
        keys = {} if reported is None else {name: reported[0][name] for name in get_cell_columns(self.table)}
        return {"Replies": self.compare_replies(**keys)}

    def _repr_html_(self) -> str:
        return render_section(self, expand_details=True)

    def _select_reported_row(self) -> tuple[pd.Series, Verdict] | None:
        table = self.table[self.table["condition"] != PROMPTING]
        return select_reported_row(table) if table["change"][table["condition"] == "real"].notna().any() else None

    def _describe_fluency(self, row: pd.Series) -> str:
        if row["empty_fraction"] == 1:
            return "All of its replies are empty."
        value, low, high = row[list(FLUENCY_CHANGE_COLUMNS)]
        change = "" if np.isnan(value) else f", a change of {format_estimate(value, low, high, '+.2f')}"
        empty = f" {row['empty_fraction']:.0%} of them are empty." if row["empty_fraction"] else ""
        return (
            f"Its replies have a fluency loss of {row['fluency_loss']:.2f} nats{change}.{empty} "
            f"In these replies {row['repetition']:.0%} of {NGRAM_LENGTH}-grams repeat, against "
            f"{self.prompts['repetition'].mean():.0%} with no edit."
        )


def _format_chat(messages: list[Mapping[str, Any]]) -> str:
    if len(messages) == 1:
        return messages[0]["content"]
    return "\n".join(f"{message['role']}: {message['content']}" for message in messages)
