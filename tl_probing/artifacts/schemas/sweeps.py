"""The saved keys of intervention sweeps."""

from tl_probing.artifacts.schemas.schema import RESULT_KEYS, Schema

SCHEMAS = {
    "edit sweep": Schema(f"{RESULT_KEYS} draws prompts tokens"),
    "patch sweep": Schema(f"{RESULT_KEYS} prompts tokens"),
    "variant sweep": Schema(f"{RESULT_KEYS} draws prompts"),
    "best variant": Schema(f"{RESULT_KEYS} draws prompts candidates choice"),
}
