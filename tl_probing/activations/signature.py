"""The signature of an extraction, which a store and all processes must share."""

from collections.abc import Mapping

from tl_probing.activations.row_extractor import Batch, RowExtractor
from tl_probing.activations.settings import ExtractionSettings
from tl_probing.artifacts.digest import compute_digest
from tl_probing.artifacts.directory_format import read_object
from tl_probing.artifacts.signature import JobSignature, LegacyCheck
from tl_probing.artifacts.store import Store
from tl_probing.data.examples import Examples
from tl_probing.lens.fingerprint.model_description import get_model_epsilon

# Stores hash these fields of `ExtractionSettings` in this order, so neither list may change.
_KEYS = ("unit", "pool", "heads", "prepend_bos", "truncate", "rule")
_LEGACY_KEYS = ("unit", "pos", "pool", "heads", "bos", "prepend_bos", "padding", "truncate", "user_hooks", "rule")


def build_extraction_job(
    extractor: RowExtractor, examples: Examples, extraction: ExtractionSettings, first_batch: Batch
) -> JobSignature:
    """Describe an extraction. Hooks count only through the self-test, so a read-only hook may be added or removed."""
    plan = extractor.plan
    settings = {
        "weights": extractor.model,
        "data": (examples.texts, plan.rows if examples.token_labels else examples.rows),
        "tokens": extractor.tokens.ids,
        "sites": list(extractor.points),
        "settings": ([getattr(extraction, key) for key in _KEYS], plan.tokens, plan.row),
    }

    def find_legacy_mismatches(store: Store, digests: Mapping[str, str]) -> list[str]:
        options = {key: getattr(extraction, key) for key in _LEGACY_KEYS} | {"user_hooks": None}
        if compute_digest((options, plan.tokens, plan.row)) != digests["settings"]:
            return ["settings"]
        # The digest of the data depends on the columns that the readers gave then. Shards depend on the tokens alone,
        # so only a finished store, which holds the table, has anything to compare.
        if not store.is_finished():
            return []
        saved = read_object(store.directory)
        rows = plan.rows.reindex(columns=saved.rows.columns)
        return [] if compute_digest([saved.texts, saved.rows]) == compute_digest([examples.texts, rows]) else ["data"]

    has_hooks = extraction.user_hooks
    return JobSignature(
        settings,
        extractor.run_self_test,
        # A hook may depend on the whole batch.
        examples=first_batch if has_hooks else first_batch[:1],
        tolerance=max(1e-4, get_model_epsilon(extractor.model)),
        is_fully_hashed=not has_hooks,
        compute_responses=dict,
        legacy_check=LegacyCheck(("data", "settings"), find_legacy_mismatches),
    )
