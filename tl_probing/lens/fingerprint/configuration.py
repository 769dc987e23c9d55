"""The settings of a model that can change its activations."""

import json
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from tl_probing.lens.models.interface import Model, get_hf_config, is_causal

# A list of exclusions, so that the settings of an unknown architecture are covered.
_IGNORED_SETTINGS = (
    # Names, versions and storage. Weights and their shapes are covered by the fingerprint.
    r"_.*|.*(name|path|version|dtype|device|architecture|checkpoint|quantization|remote_code).*|model_type|auto_map",
    r"seed|n_params|load_in_.*|tie_.*|torchscript|use_bfloat16|tf_legacy_loss|custom_pipelines|(vision|audio|generation)_config",
    # Training and task heads.
    r".*(dropout|pdrop|layerdrop|init|label|loss|jitter).*|(summary|classifier|task|finetuning)_.*|problem_type",
    # Equivalent implementations, and optional outputs and hook points.
    r".*(implementation|cache|flash).*|pretraining_tp|chunk_size_feed_forward|reorder_and_upcast_attn|return_dict.*",
    r"output_(attentions|hidden_states|past|scores|router_logits)|use_(hook_.*|attn_in|attn_result|split_qkv_input)",
    r"ungroup_grouped_query_attention|use_(mambapy|associative_scan|mamba_kernels)|.*_plan|.*logits_to_keep",
    # Tokenization and the context limit.
    r".*token_(ids?|index)|tokenizer_.*|default_(prepend_bos|padding_side)|n_ctx|n_positions|max_position_embeddings",
    # Generation.
    r"(max|min)_(length|new_tokens)|do_sample|temperature|(top|typical)_[kp]|num_(beam.*|return_sequences)|.*_penalty",
    r"early_stopping|.*ngram_size|bad_words_ids|.*suppress_tokens|remove_invalid_values|prefix",
)
_IGNORED_PATTERN = re.compile("|".join(_IGNORED_SETTINGS))
_LENGTH_DEPENDENT_ROPE_TYPES = ("dynamic", "longrope", "yarn")


def describe_configuration(model: Model) -> dict[str, Any]:
    """Return the settings as JSON values: those of transformers if the model has them, else those of `model.cfg`."""
    config = get_hf_config(model)
    source = model.cfg if config is None else config.get_text_config()
    settings = dict(_iterate_settings(source))
    if rope := settings.get("rope_parameters"):
        # Releases differ in whether they write these defaults and the alias `type`.
        settings["rope_parameters"] = {
            name: value
            for name, value in rope.items()
            if name != "type" and (name, value) != ("partial_rotary_factor", 1)
        }
        if rope.get("rope_type") in _LENGTH_DEPENDENT_ROPE_TYPES:
            settings["max_position_embeddings"] = source.max_position_embeddings
    settings["is_causal"] = is_causal(model)
    return json.loads(json.dumps(settings, default=lambda value: type(value).__name__))


def _iterate_settings(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in vars(config).items():
        if _is_ignored(name):
            continue
        if hasattr(value, "get_text_config"):
            yield from _iterate_settings(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


@cache
def _is_ignored(name: str) -> bool:
    return _IGNORED_PATTERN.fullmatch(name) is not None
