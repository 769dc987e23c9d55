"""The graph study: all experiments on one model and a set of graphs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import count
from typing import Any

import networkx as nx
import numpy as np

from tl_probing.activations.activations import Activations
from tl_probing.artifacts.provenance import Provenance, get_library_versions
from tl_probing.graphs.accuracy.curves import neighbour_curves
from tl_probing.graphs.accuracy.result import NeighbourCurves
from tl_probing.graphs.accuracy.walk_measurement import Reading, read_walks
from tl_probing.graphs.belief.fitting import compare_beliefs
from tl_probing.graphs.causal.erasure import probe_and_erase
from tl_probing.graphs.causal.family_activations import family_activations
from tl_probing.graphs.causal.induction import ablate_induction_heads, resolve_head_count
from tl_probing.graphs.causal.patching import patch_graphs
from tl_probing.graphs.causal.steering import steer_graphs
from tl_probing.graphs.conclusion import build_conclusion
from tl_probing.graphs.geometry.bases import compute_spectral_layout
from tl_probing.graphs.geometry.node_geometry import node_geometry
from tl_probing.graphs.settings import PRESETS, StudySettings
from tl_probing.graphs.task.graph_task import GraphTask
from tl_probing.graphs.task.pairs import PromptPairs, prompt_pairs
from tl_probing.graphs.task.prompts import RESIDUAL_STREAM, tokenize_walks
from tl_probing.graphs.task.structure import build_default_graphs
from tl_probing.graphs.task.walks import Walks, interleaved_walks, random_walks, segmented_walks
from tl_probing.graphs.withheld.scoring import score_withheld_edges
from tl_probing.graphs.withheld.walks import find_testable_edges
from tl_probing.lens.fingerprint.model_description import describe_model
from tl_probing.lens.hook_points.sites import sites
from tl_probing.lens.models.interface import Model, require_model
from tl_probing.results.result import Result

PARTS = ("behaviour", "withheld", "belief", "geometry", "erasure", "patching", "steering", "induction", "conclusion")
# These parts contrast the first graph with one other, so they run once for each other graph.
_PAIRWISE_PARTS = ("erasure", "patching", "steering")

type PartRunner = Callable[[str, Callable[[], Result]], Result]


def list_parts(graph_count: int) -> list[str]:
    """Return the names of a study's parts, in the order in which they run."""
    pairwise = [_get_part_name(part, index) for index in range(1, graph_count) for part in _PAIRWISE_PARTS]
    start = PARTS.index(_PAIRWISE_PARTS[0])
    return [*PARTS[:start], *pairwise, *PARTS[start + len(_PAIRWISE_PARTS) :]]


def _get_part_name(part: str, graph_index: int) -> str:
    return part if graph_index == 1 else f"{part}-{graph_index + 1}"


@dataclass(frozen=True)
class _PairSets:
    """Independent pairs of the first graph and one other. Erasure is evaluated on the `patching` pairs."""

    patching: PromptPairs
    steering: PromptPairs
    training: PromptPairs


class Study:
    """Every part of the graph study on one model. The constructor samples and validates the walks.

        results = dict(Study(model).run())
        results["conclusion"].answer

    Args:
        model: A causal TransformerLens model.
        graphs: Two or more graphs by name, by default the 4 x 4 grid and the 16-ring. The first is the clean graph of
            every prompt pair.
        settings: The sizes and the seed.
        words: A list of single-token words that replaces the built-in one, or each graph's words in node order, by
            graph name. Those override `settings.vocabulary`, and prompt pairs use the first largest graph's.
        progress: Whether to show a progress bar.

    Raises:
        ValueError: If the graphs, the words or the settings are invalid for `model`.
    """

    def __init__(
        self,
        model: Model,
        graphs: Mapping[str, nx.Graph] | None = None,
        settings: StudySettings = PRESETS["quick"],
        *,
        words: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
        progress: bool = False,
    ) -> None:
        require_model(model)
        graphs = build_default_graphs() if graphs is None else graphs
        if len(graphs) < 2:
            raise ValueError(f"graphs must contain at least two graphs, got {len(graphs)}.")
        self.model = model
        self.settings = settings
        self.progress = progress
        self.task = GraphTask(
            graphs, model.tokenizer, None if isinstance(words, Mapping) else settings.vocabulary, words
        )
        shared_words = max((words[name] for name in graphs), key=len) if isinstance(words, Mapping) else words
        self.shared_task = GraphTask(graphs, model.tokenizer, "shared", shared_words)
        self._measurements: dict[Walks, Reading] = {}
        self._activations: dict[PromptPairs, Activations] = {}
        self._sample_walks()
        for walks in (self._pure_walks[0], self._pair_sets[0].patching.clean):
            tokenize_walks(model, walks)
        for graph in graphs.values():
            compute_spectral_layout(graph)
        resolve_head_count(model, settings.n_heads)

    def describe(self) -> Provenance:
        """Describe every input that determines the results.

        Returns:
            The model, both tasks, the settings and the library versions.
        """
        tasks = {"task": self.task.describe(), "shared_task": self.shared_task.describe()}
        settings = {"settings": asdict(self.settings), "versions": get_library_versions()}
        return {"model": describe_model(self.model), **tasks, **settings}

    def run(self, keep: PartRunner = lambda _, compute: compute()) -> Iterator[tuple[str, Result]]:
        """Run each of `PARTS`, or only "behaviour" and "conclusion" if the model does not learn the task.

        "withheld" is skipped if no graph has a testable edge. "erasure", "patching" and "steering" contrast the first
        graph with the second; "erasure-3" and so on contrast it with each later graph.

        Args:
            keep: Called with a part's name and the function that computes it. It may return a stored result instead.

        Yields:
            The name and the result of each part.
        """
        curves = keep("behaviour", self._compute_curves)
        assert isinstance(curves, NeighbourCurves)
        results: dict[str, Result] = {"behaviour": curves}
        yield "behaviour", curves
        for name, compute in self._list_analyses(curves) if curves.learned else ():
            results[name] = keep(name, compute)
            yield name, results[name]
        yield "conclusion", keep("conclusion", lambda: build_conclusion(results, self.describe()))

    def _list_analyses(self, curves: NeighbourCurves) -> Iterator[tuple[str, Callable[[], Result]]]:
        if len(find_testable_edges(self.task)):
            yield "withheld", self._score_withheld_edges
        yield "belief", partial(self._compare_beliefs, curves)
        yield "geometry", self._measure_geometry
        for index, pairs in enumerate(self._pair_sets, 1):
            yield _get_part_name("erasure", index), partial(self._run_erasure, pairs)
            yield _get_part_name("patching", index), partial(patch_graphs, self.model, pairs.patching, **self._options)
            yield _get_part_name("steering", index), partial(self._run_steering, pairs)
        yield "induction", self._run_ablation

    def _sample_walks(self) -> None:
        settings = self.settings
        # Each set has a separate random stream, so the sets are independent.
        seeds = (int(np.random.SeedSequence([settings.seed, stream]).generate_state(1)[0]) for stream in count())
        first, *others = self.task.names
        self._withheld_seed = next(seeds)
        self._pair_sets = [
            _PairSets(
                *(
                    prompt_pairs(self.shared_task, first, other, pair_count, settings.pair_length, seed=next(seeds))
                    for pair_count in (settings.n_pairs, settings.n_edited_pairs, settings.n_contexts)
                )
            )
            for other in others
        ]
        self._ablation_walks = [
            random_walks(self.task, name, settings.n_ablated_walks, settings.ablated_length, seed=next(seeds))
            for name in self.task.names
        ]
        mixtures = [
            {first: 1 - rho} | dict.fromkeys(others, rho / len(others))
            for rho in dict.fromkeys(settings.mixtures)
            if rho > 0 and (rho < 1 or len(others) > 1)
        ]
        sizes = {"n_walks": settings.n_walks, "length": settings.length}
        sample_segments = partial(
            segmented_walks,
            self.task,
            n_walks=settings.n_walks,
            length=settings.length,
            segment_length=settings.segment_length,
        )
        self._pure_walks = [sample_segments({name: 1}, seed=next(seeds)) for name in self.task.names]
        self._mixed_walks = [sample_segments(mixture, seed=next(seeds)) for mixture in mixtures]
        has_same_words = len(set(map(len, self.shared_task.graphs.values()))) == 1
        self._interleaved_walks = [
            interleaved_walks(self.shared_task, mixture, **sizes, seed=next(seeds))
            for mixture in mixtures
            if has_same_words
        ]

    def _measure_walks(self, walks: Walks) -> Reading:
        """Measure `walks` once, for both the curves and the geometry."""
        if walks not in self._measurements:
            self._measurements[walks] = read_walks(
                self.model,
                walks,
                () if walks in self._mixed_walks else RESIDUAL_STREAM,
                # The default lengths of a short walk are fewer than a belief model has parameters.
                lengths=None if walks.length > 100 else [*range(10, walks.length, 10), walks.length],
                # Interleaved walks serve only the geometry, so they need almost no logits.
                window=1 if walks in self._interleaved_walks else self.settings.window,
                mean_window=self.settings.mean_window,
                progress=self.progress,
            )
        return self._measurements[walks]

    def _compute_curves(self) -> Result:
        return neighbour_curves(
            *map(self._measure_walks, self._pure_walks + self._mixed_walks), seed=self.settings.seed
        )

    def _compare_beliefs(self, curves: NeighbourCurves) -> Result:
        return compare_beliefs(curves.examples, graphs=self.task.graphs, seed=self.settings.seed)

    def _measure_geometry(self) -> Result:
        return node_geometry(
            *map(self._measure_walks, self._pure_walks + self._interleaved_walks), seed=self.settings.seed
        )

    def _run_erasure(self, pairs: _PairSets) -> Result:
        return probe_and_erase(
            self.model,
            self._extract_activations(pairs.training),
            pairs.patching,
            self._edited_sites,
            n_controls=self.settings.n_controls,
            **self._options,
        )

    def _run_steering(self, pairs: _PairSets) -> Result:
        return steer_graphs(
            self.model,
            self._extract_activations(pairs.training),
            pairs.steering,
            self._edited_sites,
            strengths=self.settings.strengths,
            n_controls=self.settings.n_controls,
            **self._options,
        )

    def _run_ablation(self) -> Result:
        return ablate_induction_heads(
            self.model,
            *self._ablation_walks,
            k=self.settings.n_heads,
            n_random=self.settings.n_head_sets,
            window=min(self.settings.ablated_length // 3, 50),
            mean_window=self.settings.mean_window,
            **self._options,
        )

    def _score_withheld_edges(self) -> Result:
        return score_withheld_edges(
            self.model,
            self.task,
            self.settings.n_withheld_walks,
            self.settings.withheld_length,
            seed=self._withheld_seed,
            progress=self.progress,
        )

    def _extract_activations(self, pairs: PromptPairs) -> Activations:
        """Extract the activations of `pairs` once, for both erasure and steering. Only the latest are cached."""
        if pairs not in self._activations:
            self._activations.clear()
            all_sites = sites(self.model, RESIDUAL_STREAM)
            probed_sites = all_sites[: all_sites.index(self._edited_sites[-1]) + 1]
            self._activations[pairs] = family_activations(
                self.model, pairs, probed_sites, n_positions=self.settings.n_positions, progress=self.progress
            )
        return self._activations[pairs]

    @property
    def _edited_sites(self) -> list[str]:
        """Evenly spaced sites in the model's second half. Edits of the last layer's output only shift the logits."""
        all_sites = sites(self.model, RESIDUAL_STREAM)
        site_count = self.settings.n_edited_layers or len(all_sites)
        if site_count >= len(all_sites):
            return all_sites
        step = max(1, len(all_sites) // (2 * site_count + 2))
        return all_sites[-1 - step :: -step][:site_count][::-1]

    @property
    def _options(self) -> dict[str, Any]:
        return {"seed": self.settings.seed, "progress": self.progress}
