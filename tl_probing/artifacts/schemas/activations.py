"""The saved keys of activations."""

from tl_probing.artifacts.schemas.schema import AddKeys, Schema

SCHEMAS = {
    "activations": Schema("tensors rows texts n_heads provenance token_ids", migrations=(AddKeys(token_ids=None),)),
    "stored matrices": Schema("sites shards sizes places", attributes={"places": "offsets"}),
}
