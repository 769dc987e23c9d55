"""Running a model over examples and recording only the requested rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from tl_probing.activations.activations import Activations
from tl_probing.activations.collection import extract_to_memory, extract_to_store
from tl_probing.activations.inputs import tokenize_examples
from tl_probing.activations.plan import Pool
from tl_probing.activations.row_extractor import RowExtractor
from tl_probing.activations.settings import ExtractionSettings, get_matching_extraction_options, serialize_position
from tl_probing.activations.sharded_matrices import ShardedMatrices
from tl_probing.activations.signature import build_extraction_job
from tl_probing.activations.token_labels import plan_labeled_rows, resolve_position
from tl_probing.artifacts.directory_format import read_object
from tl_probing.artifacts.distributed import create_progress_bar, run_on_main_rank, split_batches_across_ranks
from tl_probing.artifacts.provenance import Provenance, get_library_versions
from tl_probing.artifacts.store import Store, StorePath
from tl_probing.data.arguments import as_integer
from tl_probing.lens.arguments import as_heads, require_device, require_store_path
from tl_probing.lens.fingerprint.model_description import describe_model
from tl_probing.lens.hook_points.sites import Sites, find_sites, is_attention_map
from tl_probing.lens.hook_points.user_hooks import has_user_hooks
from tl_probing.lens.models.interface import Model, evaluation_mode
from tl_probing.lens.passes.recording import describe_recording, plan_recording_batches
from tl_probing.lens.positions.selection import Position, as_position, describe_position
from tl_probing.lens.tokenization.tokens import Prompts


def extract(
    model: Model,
    data: Prompts,
    sites: Sites,
    *,
    pos: Position | None = None,
    pool: Pool | None = None,
    heads: int | Sequence[int] | None = None,
    labels: ArrayLike | Mapping[Any, ArrayLike] | None = None,
    groups: ArrayLike | None = None,
    attention_mask: Tensor | None = None,
    prepend_bos: bool | None = None,
    truncate: bool = False,
    batch_tokens: int | None = None,
    device: str | torch.device = "cpu",
    store: StorePath = None,
    progress: bool = False,
) -> Activations:
    """Read `sites` for every word or text of `data`. Rows come back in input order.

    Args:
        model: A `TransformerBridge` or a `HookedTransformer`.
        data: A reader's `Examples`, a DataFrame or Hugging Face dataset (columns text or messages, and label and
            group if it has them), strings, chats, or token ids (a tensor, lists, or a tokenizer's output).
        sites: Hook names, with `*` for the layer. A per-head site has its heads concatenated in a row.
        pos: For texts: an index, a slice, "all", a selector such as `Role("user")`, or one entry per example.
            Several positions give a row per token unless they are pooled. BOS is read only when named by its
            index, 0. The default is the last token, or the last content token of a final assistant message.
        pool: How the tokens of a word (default "last") or a text become one row. The default `pos` is then every
            token of a string, and the content of every message of a chat.
        heads: At per-head sites, the heads to keep.
        labels: For strings or token ids, one per text. For token ids, alternatively one per token: `[batch, pos]`, or
            ragged lists. The default `pos` is then "all", and a token whose label is None, NaN or -100 (if no
            other label is below -1) gets no row. A dict of labels gives a column of `rows` for each key.
        groups: One per text, for strings or tokens. Texts of one group are never split between training and test.
        attention_mask: Which entries of a token tensor are not padding. By default, runs of the pad token at either
            end are padding.
        prepend_bos: Whether to start with BOS. By default a string follows the model, and a chat its template.
        truncate: Truncate texts to the model's context instead of raising an error. Truncated words get no row.
        batch_tokens: The maximum number of tokens in a pass. It affects memory and speed, never the result.
        device: The device of the returned rows. A store's rows are loaded to it on access.
        store: A directory to stream the rows to, instead of memory. The same call resumes an interrupted run.
        progress: Show a progress bar.

    Returns:
        A `[row, d]` matrix for each site, and a table that describes the rows.

    Raises:
        ValueError: If a site is unknown, a text is too long, or `pos` selects no token of an example.
    """
    points = find_sites(model, sites)
    require_device(device)
    batch_tokens = None if batch_tokens is None else as_integer("batch_tokens", batch_tokens, minimum=1)
    heads = as_heads(heads, points)
    require_store_path(store)
    if attention_sites := list(filter(is_attention_map, points)):
        raise ValueError(f"{attention_sites[0]} has no fixed width, so it cannot be a row. Use model.run_with_cache.")
    examples, tokens = tokenize_examples(
        model, data, labels, groups, attention_mask=attention_mask, prepend_bos=prepend_bos, truncate=truncate
    )
    pos = resolve_position(examples, as_position(pos), pool)
    plan = plan_labeled_rows(model, examples, tokens, pos, pool)

    has_hooks = has_user_hooks(model)
    settings = ExtractionSettings(
        unit=plan.unit,
        pos=None if plan.pos is None else describe_position(plan.pos),
        pool=plan.pool,
        heads=None if heads is None else np.atleast_1d(heads).tolist(),
        bos=bool(tokens.has_bos.any()),
        prepend_bos=prepend_bos,
        truncate=truncate,
        user_hooks=has_hooks,
        rule=serialize_position(plan.pos),
        is_default_pos=pos is None,
    )
    with evaluation_mode(model):
        batches = plan_recording_batches(model, tokens, points, batch_tokens)
        optimizations = describe_recording(model, tokens, points, batches)
    provenance = {
        "model": describe_model(model),
        "data": examples.source,
        "extraction": asdict(settings),
        "optimizations": optimizations,
        "versions": get_library_versions(),
    }
    extractor = RowExtractor(model, points, tokens, plan, heads)
    batches = batches if has_hooks else split_batches_across_ranks(batches)
    job = build_extraction_job(extractor, examples, settings, batches[0])
    token_ids = None
    if examples.tokens is not None:
        token_ids = torch.from_numpy(np.where(examples.tokens.layout, examples.tokens.ids, -1)).int()

    def build_activations(matrices: Mapping[str, Tensor]) -> Activations:
        return Activations(matrices, plan.rows, examples.texts, extractor.n_heads, provenance, token_ids)

    bar = create_progress_bar("Extracting", int(tokens.lengths.sum()), "token", progress)
    with evaluation_mode(model), bar, job.verify_and_open_store(store) as opened_store:
        if opened_store is None:
            return build_activations(extract_to_memory(extractor, batches, device, bar))
        extract_to_store(extractor, batches, opened_store, bar)
        run_on_main_rank(lambda: _finish_store(opened_store, extractor, build_activations))
    acts = read_object(opened_store.directory)
    return replace(acts, tensors=replace(acts.tensors, device=device))


def extract_like(model: Model, texts: Prompts, provenance: Provenance, pos: Position | None = None) -> Activations:
    """Extract new texts with the site and the settings that `provenance` records."""
    data, options = get_matching_extraction_options(texts, provenance, pos)
    return extract(model, data, provenance["site"], **options)


def _finish_store(store: Store, extractor: RowExtractor, build: Callable[[ShardedMatrices], Activations]) -> None:
    if not store.is_finished():
        matrices = ShardedMatrices.from_shards(list(extractor.points), store.open_shards(), len(extractor.plan.rows))
        store.finish(build(matrices))
