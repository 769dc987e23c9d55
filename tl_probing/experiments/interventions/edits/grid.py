"""The edits of a sweep over sites and strengths: the real one, and each draw of its controls."""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from tl_probing.data.arguments import as_integer, as_number, as_seed
from tl_probing.data.labels import as_array
from tl_probing.erasers.scrubber import Scrubber
from tl_probing.hooks.build import expand_patterns, resolve_edits
from tl_probing.hooks.edit import Edit
from tl_probing.hooks.scaled import MatchedSteer, ScaledEdit
from tl_probing.hooks.steer import Steer, SteeringVector
from tl_probing.lens.hook_points.sites import Sites, match_sites
from tl_probing.lens.models.interface import Model
from tl_probing.probes.probe import Probe

type ControlEdits = Mapping[str, Mapping[str, Sequence[Edit]]]


@dataclass(frozen=True, eq=False)
class EditGrid:
    """Each site's edit and controls, at several strengths.

    Attributes:
        edits: The real edit of each site.
        strengths: The multiples of each edit's change.
        controls: The user's control edits, by condition and site.
        random_seeds: For each site, the seed of each random control.
    """

    edits: dict[str, Edit]
    strengths: list[float]
    controls: ControlEdits
    random_seeds: dict[str, list[int]]

    @classmethod
    def from_arguments(
        cls, model: Model, edit: Any, sites: Sites | None, *, strengths: Any, n_random: int, controls: Any, seed: int
    ) -> Self:
        """Validate and convert the arguments of the same names of `edit_sweep`."""
        strengths = as_strengths(strengths)
        n_random = as_integer("n_random", n_random)
        edits = _resolve_edits(model, edit, sites)
        seeds = np.random.default_rng(as_seed(seed)).integers(1 << 62, size=(len(edits), n_random)).tolist()
        controls = _resolve_controls(model, controls, list(edits))
        return cls(edits, strengths, controls, dict(zip(edits, seeds, strict=True)))

    def list_edits(self) -> list[tuple[str, Edit]]:
        """Return every edit that the user gave, real or control, with its site."""
        pairs = list(self.edits.items())
        for by_site in self.controls.values():
            pairs += [(site, control) for site, controls in by_site.items() for control in controls]
        return pairs

    def iterate_runs(self, site: str, *, per_head: bool = False) -> Iterator[tuple[float, str, int, Edit]]:
        """Yield the strength, condition, draw and edit of each run, in the order of `compare_with_controls`."""
        for strength in self.strengths:
            yield strength, "real", 0, ScaledEdit(self.edits[site], strength)
            for draw, seed in enumerate(self.random_seeds[site]):
                yield strength, "random", draw, ScaledEdit(self.edits[site], strength, seed, per_head=per_head)
            for condition, by_site in self.controls.items():
                for draw, control in enumerate(by_site.get(site, ())):
                    yield strength, condition, draw, ScaledEdit(control, strength)


def build_steering_edits(
    vectors: Mapping[str, SteeringVector | ArrayLike], n_shuffled: int | None
) -> tuple[dict[str, Steer], ControlEdits]:
    """Return the `edit` and the `controls` of the `edit_sweep` that steers with `vectors`."""
    if not isinstance(vectors, Mapping):
        raise TypeError(f"vectors must be a dict such as {{site: vector}}, got {type(vectors).__name__}.")
    n_shuffled = None if n_shuffled is None else as_integer("n_shuffled", n_shuffled)
    edits = {}
    shuffled = {}
    for pattern, vector in vectors.items():
        if isinstance(vector, Probe):
            raise TypeError(
                f"vectors[{pattern!r}] is a probe. Use tlp.probe_vectors(acts), which adds shuffled-label controls, "
                "or probe.direction()."
            )
        controls: Any = vector.shuffled if isinstance(vector, SteeringVector) else []
        if n_shuffled is not None and n_shuffled > len(controls):
            raise ValueError(
                f"n_shuffled is {n_shuffled}, but the vector for {pattern} has {len(controls)} shuffled-label controls."
            )
        edits[pattern] = Steer(vector)
        shuffled[pattern] = [MatchedSteer(control, edits[pattern]) for control in controls[:n_shuffled]]
    return edits, {"shuffled": shuffled}


def as_strengths(strengths: Any) -> list[float]:
    values = list(dict.fromkeys(as_number("strengths", value) for value in as_array(strengths).ravel().tolist()))
    if not values:
        raise ValueError(f"strengths must contain at least one number, got {strengths!r}.")
    return values


def _resolve_controls(model: Model, controls: Any, sites: list[str]) -> dict[str, dict[str, list[Edit]]]:
    controls = {} if controls is None else controls
    if not isinstance(controls, Mapping) or not all(isinstance(value, Mapping) for value in controls.values()):
        raise TypeError(f"controls must be {{condition: {{site: [edit, ...]}}}}, got {reprlib.repr(controls)}.")
    # Each access to `hook_dict` rebuilds it.
    names = list(model.hook_dict) if controls else []
    expanded = {}
    for condition, by_pattern in controls.items():
        if condition in ("real", "random"):
            raise ValueError(f"controls has the condition {condition!r}, which the sweep itself uses. Rename it.")
        for pattern, edits in by_pattern.items():
            if not isinstance(edits, Sequence) or not all(isinstance(edit, Edit) for edit in edits):
                raise TypeError(f"controls[{condition!r}][{pattern!r}] must be a list of edits, got {edits!r}.")
            if set(sites).isdisjoint(match_sites(pattern, names)):
                raise ValueError(f"controls[{condition!r}] names {pattern}, but the swept sites are {sites}.")
        expanded[condition] = expand_patterns(model, by_pattern)
    return expanded


def _resolve_edits(model: Model, edit: Any, sites: Sites | None) -> dict[str, Edit]:
    if isinstance(edit, Scrubber) and len(edit) > 1:
        raise TypeError(
            f"edit is a Scrubber, whose {len(edit)} erasers must act together, but edit_sweep edits one site at a "
            'time. Use tlp.variant_sweep(model, prompts, {"scrubbed": scrubber.hooks(pos=...)}, metric=...).'
        )
    return resolve_edits(model, edit, sites)
