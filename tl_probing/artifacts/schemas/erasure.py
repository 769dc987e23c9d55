"""The saved keys of erasers and erasure results."""

from tl_probing.artifacts.schemas.schema import RESULT_KEYS, AddKeys, Schema

SCHEMAS = {
    "eraser": Schema(
        "mean reads writes method width provenance change relative_change rounds converged",
        migrations=(AddKeys(change=None, relative_change=None, rounds=None, converged=True),),
    ),
    "scrubber": Schema("erasers"),
    "amnesic": Schema(f"{RESULT_KEYS} effects by_class draws probes erasers"),
    "erasure check": Schema(f"{RESULT_KEYS} site eraser"),
}
