"""The saved keys of results on generated text."""

from tl_probing.artifacts.schemas.schema import RESULT_KEYS, Schema

SCHEMAS = {"generation sweep": Schema(f"{RESULT_KEYS} draws prompts scorer_prompts")}
