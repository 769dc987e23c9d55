"""The record that identifies a model in a provenance, and the check against it."""

import copy
import hashlib
import re
from pathlib import Path, PurePath, PureWindowsPath
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from tl_probing.artifacts.digest import get_digest_parts
from tl_probing.artifacts.model_identity import describe_difference, require_same_model
from tl_probing.artifacts.provenance import Provenance
from tl_probing.lens.fingerprint.configuration import describe_configuration
from tl_probing.lens.fingerprint.model_cache import ModelCache
from tl_probing.lens.fingerprint.weight_sketch import describe_weights
from tl_probing.lens.models.attached_saes import (
    describe_sae_output,
    describe_sae_settings,
    find_sae_wrappers,
    get_sae_site,
)
from tl_probing.lens.models.interface import (
    Model,
    get_hf_config,
    is_bridge,
    is_model,
    list_modules,
    lock_model,
    unwrap_compiled,
)
from tl_probing.lens.models.peft_layers import (
    find_peft_layers,
    find_unused_parameters,
    get_applied_adapters,
    get_merged_adapters,
)
from tl_probing.lens.positions.tokenizer_calls import call_tokenizer
from tl_probing.lens.tokenization.tokens import Tokens

_TOKENIZER_SAMPLE = "The 12 quick foxes,\n  na\u00efve \u6f22\u5b57!"
_identities = ModelCache[Provenance]()


def describe_model(model: Model) -> Provenance:
    """Return the model's record for a provenance. It always reads the weights, and so refreshes the cache."""
    with lock_model(model):
        return {
            "name": _sanitize_model_name(str(model.cfg.model_name)),
            "revision": getattr(get_hf_config(model), "_commit_hash", None) or _find_cached_revision(model),
            "class": "TransformerBridge" if is_bridge(model) else "HookedTransformer",
            **copy.deepcopy(_get_identity(model, refresh=True)),
            **describe_tokenizer(model),
        }


def describe_tokenizer(model: Model) -> Provenance:
    template = getattr(model.tokenizer, "chat_template", None)
    return {
        "tokenizer": None if model.tokenizer is None else _hash_tokenizer(model),
        "chat_template": _hash_value(template) if template else None,
    }


def require_matching_model(model: Model, provenance: Provenance, description: object) -> None:
    """Raise a ValueError if `provenance` is from another model. An unchanged model's weights are not sampled again."""
    if provenance.get("model") and describe_difference(provenance["model"], _get_identity(model)):
        # The cache cannot detect every write through `weight.data`, so a rejection never relies on it.
        require_same_model(provenance, {"model": _get_identity(model, refresh=True)}, description)


def _get_identity(model: Model, *, refresh: bool = False) -> Provenance:
    return _identities.get(model, lambda: _compute_identity(unwrap_compiled(model)), refresh=refresh)


def _compute_identity(model: Model) -> Provenance:
    layers = find_peft_layers(list_modules(model))
    unused_ids = {id(parameter) for layer in layers for parameter in find_unused_parameters(layer)}
    root: Any = getattr(model, "original_model", model)
    # Adapter names are omitted. A layer that is both merged and disabled unmerges in its next pass.
    states = (
        "unmerging"
        if layer.disable_adapters and get_merged_adapters(layer)
        else [*get_applied_adapters(layer).values()]
        for layer in (find_peft_layers(root.modules()) if layers else ())
    )
    adapters = list(filter(None, states))
    return {
        **describe_weights(model.parameters(), unused_ids),
        "configuration": describe_configuration(model) | _describe_saes(model),
        "adapters": _hash_value(adapters) if adapters else None,
    }


def _describe_saes(model: Model) -> dict[str, Any]:
    """Return the settings that identify attached SAEs. Two records are compared only on the settings in both.

    So an SAE with its error term, which leaves the model's activations unchanged, conflicts only with another SAE at
    its site. `reconstructed_sites` is in every record, so an SAE without that term also conflicts with its absence.
    """
    settings: dict[str, Any] = {}
    reconstructed_sites = {}
    for wrapper in find_sae_wrappers(list_modules(model)):
        site = get_sae_site(wrapper)
        fingerprint = describe_weights(wrapper.sae.state_dict().values(), ())["fingerprint"]
        settings[f"SAE at {site}"] = _hash_value((fingerprint, describe_sae_settings(wrapper)))
        if not wrapper.use_error_term:
            reconstructed_sites[site] = {"exclude_special_tokens": copy.copy(wrapper.exclude_special_tokens)}
    return settings | {"reconstructed_sites": reconstructed_sites}


@get_digest_parts.register(torch.nn.Module)
def _get_module_digest_parts(module: torch.nn.Module) -> list[Any]:
    # The weights of attached SAEs are not among the model's parameters.
    wrappers = find_sae_wrappers(list_modules(module)) if is_model(module) else []
    saes = [
        (get_sae_site(wrapper), wrapper.sae, describe_sae_settings(wrapper), describe_sae_output(wrapper))
        for wrapper in wrappers
    ]
    return [*get_digest_parts.dispatch(object)(module), *saes]


def get_model_epsilon(model: Model) -> float:
    """Return the machine epsilon of the model's dtype."""
    return torch.finfo(next(model.parameters()).dtype).eps


@get_digest_parts.register(Tokens)
def _get_token_digest_parts(tokens: Tokens) -> list[Any]:
    # `tokenized_texts` hold a tokenizer, whose state changes as it is used.
    return [tokens.ids, tokens.layout]


def _sanitize_model_name(name: str) -> str:
    """Return a hub name unchanged, or the last component of a path or URL, which may hold a user name or a token."""
    path = PureWindowsPath(name.partition("?")[0])
    is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not Path(name).exists()
    return name if is_hub_name else path.name


def _find_cached_revision(model: Model) -> str | None:
    """Return the hub commit that the model's name resolves to in the local cache."""
    source = model.original_model if is_bridge(model) else model.tokenizer
    try:
        config_path = try_to_load_from_cache(getattr(source, "name_or_path", ""), "config.json")
    except HFValidationError:
        return None
    return PurePath(config_path).parent.name if isinstance(config_path, str) else None


def _hash_tokenizer(model: Model) -> str:
    tokenizer = model.tokenizer
    sampled_tokens = tokenizer.convert_ids_to_tokens(range(0, tokenizer.vocab_size, 97))
    return _hash_value(
        (sampled_tokens, call_tokenizer(tokenizer, _TOKENIZER_SAMPLE, add_special_tokens=False)["input_ids"])
    )


def _hash_value(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
