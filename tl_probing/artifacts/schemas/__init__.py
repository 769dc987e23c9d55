"""The keys that each built-in kind saves. These, not Python's attribute names, are the file format.

To rename an attribute, map its key to the new name in `attributes`. To add one, list its key and append an `AddKeys`
migration with the value that earlier files imply. Never remove a migration.
"""

from tl_probing.artifacts.schemas import (
    activations,
    edits,
    erasure,
    generation,
    graphs,
    monitors,
    probes,
    probing,
    sweeps,
)

_AREAS = (activations, edits, erasure, generation, graphs, monitors, probes, probing, sweeps)
SCHEMAS = {**area.SCHEMAS for area in _AREAS}
