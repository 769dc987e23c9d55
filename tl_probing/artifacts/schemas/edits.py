"""The saved keys of edits."""

from tl_probing.artifacts.schemas.schema import AddKeys, Schema

SCHEMAS = {
    "ablate": Schema(
        "value width provenance head_means", migrations=(AddKeys(width=None, provenance={}, head_means=None),)
    ),
    "ablate direction": Schema("basis shuffled width provenance"),
    "add noise": Schema("std seed"),
    "clamp direction": Schema("basis shuffled min max width provenance"),
    "hook": Schema("edit site pos heads dims during transfer gate_index", migrations=(AddKeys(gate_index=None),)),
    "patch": Schema(
        "source basis shuffled provenance", optional="width", migrations=(AddKeys(basis=None, shuffled=None),)
    ),
    "position means": Schema("means lengths prompt_templates width provenance"),
    "resample": Schema("donors seed provenance"),
    "steer": Schema(
        "vector strength preserve_norm shape shuffled width provenance",
        migrations=(AddKeys(preserve_norm=False, shape=None, shuffled=None),),
    ),
    "steering vector": Schema("vector shuffled provenance"),
}
