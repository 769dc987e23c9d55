"""Prefix sharing, standing edits and batched variants, against `run_with_hooks` on one prompt at a time."""

from contextlib import ExitStack, nullcontext
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from torch.nn.utils.rnn import pad_sequence
from torch.overrides import TorchFunctionMode

import tl_probing as tlp
from tests.support.architectures import ARCHITECTURES, build_bridge, build_reference
from tests.support.pass_observer import count_tokens, interrupt_after, record_passes
from tests.support.tiny_models import LAYER_COUNT, RESID, WIDTH, requires_latest_release
from tl_probing.lens.models.interface import patch_attribute
from tl_probing.lens.models.rope import reset_dynamic_rope
from tl_probing.lens.passes.prefix_tree import PrefixTree
from tl_probing.lens.runner.prefix_groups import group_examples
from tl_probing.lens.runner.runner import open_runner
from tl_probing.lens.tokenization.tokens import encode_prompts
from tl_probing.metrics.terms import prepare_terms

TOLERANCE = {"atol": 3e-4, "rtol": 3e-4}
VECTOR = torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))
METRIC = tlp.LogitDiff(5, 9)
PRE = "blocks.*.hook_resid_pre"


class TanhEdit(tlp.Edit):
    def apply(self, x):
        return x.tanh() * x.norm(dim=-1, keepdim=True) / 3


def make_tree_prompts(seed, prompt_count=6, prefix_length=24):
    """Return prompts that branch from earlier ones at random depths. Some are equal, or are prefixes of others."""
    generator = np.random.default_rng(seed)
    prompts = [generator.integers(3, 50, prefix_length + 6).tolist()]
    while len(prompts) < prompt_count:
        parent = prompts[generator.integers(len(prompts))]
        depth = generator.integers(prefix_length, len(parent) + 1)
        prompts.append(parent[:depth] + generator.integers(3, 50, generator.integers(0, 6)).tolist())
    return prompts


def pad_prompts(prompts, side="right"):
    ids = pad_sequence(list(map(torch.tensor, prompts)), batch_first=True, padding_side=side)
    return ids, (ids > 0).long()


@torch.no_grad()
def run_reference(model, prompt, hooks=(), sites=()):
    """Return the metric and the activations at `sites`."""
    activations = {}
    recorders = [(site, lambda x, hook, site=site: activations.update({site: x[0].flatten(1)})) for site in sites]
    reset_dynamic_rope(model)
    logits = model.run_with_hooks(torch.tensor([prompt]), fwd_hooks=[*hooks, *recorders])[0, -1]
    return float(logits[5] - logits[9]), activations


def check_extraction(model, prompts, sites, standing=(), attach=nullcontext, side="right"):
    ids, mask = pad_prompts(prompts, side)
    with attach():
        acts = tlp.extract(model, ids, sites, pos=slice(0, None), attention_mask=mask)
    expected = [run_reference(model, prompt, standing, acts.sites)[1] for prompt in prompts]
    for site in acts.sites:
        assert_allclose(np.asarray(acts[site]), torch.cat([rows[site] for rows in expected]), **TOLERANCE)
    return acts.provenance["optimizations"]


def check_variants(model, prompts, variants, standing=(), attach=nullcontext, **options):
    ids, mask = pad_prompts(prompts)
    with attach():
        actual = tlp.run_variants(model, ids, variants, metric=METRIC, attention_mask=mask, **options)
    expected = [[run_reference(model, prompt, [*standing, *hooks])[0] for prompt in prompts] for hooks in variants]
    assert_allclose(actual, expected, **TOLERANCE)


def get_provenance(model, prompts):
    ids, mask = pad_prompts(prompts)
    (term,) = prepare_terms(METRIC, model, encode_prompts(model, ids, attention_mask=mask))
    with open_runner(model, ["blocks.0.hook_resid_post"]) as runner:
        runner.run(term.tokens, [], term.readout)
        return {"path": runner.path, "optimizations": runner.optimizations}


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=40), min_size=1, max_size=12))
def test_each_tree_token_attends_to_exactly_its_own_prefix(prompts):
    tree = PrefixTree(prompts)
    assert tree.node_count == len({tuple(prompt[: stop + 1]) for prompt in prompts for stop in range(len(prompt))})
    layout = tree.build_layout()
    key_nodes = np.hstack([layout.prefix, np.arange(layout.example.size).reshape(tree.shape)])
    for example, prompt in enumerate(prompts):
        for position in range(len(prompt)):
            row, slot = divmod(tree.node_index[example, position], tree.shape[1])
            is_visible = layout.is_visible[row, slot].numpy()
            assert key_nodes[row, is_visible].tolist() == tree.node_index[example, : position + 1].tolist()
            assert layout.key_positions[row, is_visible].tolist() == list(range(position + 1))
            assert prompts[layout.example[row, slot]][: position + 1] == prompt[: position + 1]


edit_hooks = st.builds(
    lambda edit, layer, name, pos: edit.at(f"blocks.{layer}.{name}", pos=pos),
    st.sampled_from([TanhEdit(), tlp.Steer(VECTOR, 1.5), tlp.Patch(-VECTOR)]),
    st.integers(0, LAYER_COUNT - 1),
    st.sampled_from(["hook_resid_pre", "hook_resid_post", "hook_mlp_out", "attn.hook_z"]),
    st.sampled_from([2, -1, -3, "all", slice(-4, None)]),
)


@settings(max_examples=6)
@given(
    seed=st.integers(0, 1000),
    standing=st.lists(edit_hooks, max_size=2),
    variants=st.lists(st.lists(edit_hooks, max_size=2), min_size=1, max_size=3),
    uses_editing=st.booleans(),
    side=st.sampled_from(["left", "right"]),
    memory=st.sampled_from([2_000_000, None]),
)
def test_random_trees_and_standing_edits_match_the_reference(
    family_model, seed, standing, variants, uses_editing, side, memory
):
    def attach():
        return tlp.editing(family_model, standing) if uses_editing else family_model.hooks(fwd_hooks=standing)

    prompts = make_tree_prompts(seed, prompt_count=4)
    sites = [RESID, "blocks.1.attn.hook_k", "hook_embed", "ln_final.hook_normalized"]
    check_extraction(family_model, prompts, sites, standing, attach, side)
    check_variants(family_model, prompts, variants, standing, attach, memory=memory)


@pytest.mark.parametrize("attachment", ["none", "editing", "hooks"])
def test_every_family_uses_the_optimizations_around_our_own_edits(family_model, attachment):
    hooks = [tlp.Steer(VECTOR).at("blocks.1.hook_resid_pre", pos="all")]
    contexts = {"editing": lambda: tlp.editing(family_model, hooks), "hooks": lambda: family_model.hooks(hooks)}
    with contexts.get(attachment, nullcontext)():
        provenance = get_provenance(family_model, make_tree_prompts(0))
    assert provenance["path"] == "packed" and set(provenance["optimizations"].values()) == {"used"}


@pytest.mark.parametrize("kind", ["last position", "per example"])
def test_standing_edit_ends_the_prefix_that_paired_prompts_share(model, kind):
    prompts = make_tree_prompts(1, prompt_count=3, prefix_length=3)
    sources = [[*prompt, 7, 8] for prompt in prompts]
    site, values = "blocks.0.hook_resid_post", torch.randn(3, WIDTH, generator=torch.Generator().manual_seed(1))
    pos = -3 if kind == "last position" else 1
    (clean, clean_mask), (corrupt, corrupt_mask) = pad_prompts(sources), pad_prompts(prompts)
    positions = [len(prompt) - 1 for prompt in prompts]
    with tlp.editing(model, [(tlp.Steer(VECTOR) if pos < 0 else tlp.Patch(values)).at(site, pos=pos)]):
        masks = {"clean_mask": clean_mask, "corrupt_mask": corrupt_mask}
        result = tlp.patch_sweep(model, clean, corrupt, site, metric=METRIC, pos=positions, **masks)
    expected = []
    for source, prompt, value, position in zip(sources, prompts, values, positions, strict=True):
        standing = (tlp.Steer(VECTOR) if pos < 0 else tlp.Patch(value)).at(site, pos=pos)
        patch = tlp.Patch(run_reference(model, source, [standing], [site])[1][site][position])
        expected.append(run_reference(model, prompt, [standing, patch.at(site, pos=position)])[0])
    assert_allclose(result.examples["value"], expected, **TOLERANCE)


def test_per_example_standing_edit_separates_equal_prompts(model):
    prompts, site = make_tree_prompts(2, prompt_count=1) * 6, "blocks.0.hook_resid_post"
    values = torch.randn(6, WIDTH, generator=torch.Generator().manual_seed(1))
    with tlp.editing(model, [tlp.Patch(values).at(site, pos=-3)]):
        acts = tlp.extract(model, prompts, "blocks.2.hook_resid_post")
    assert acts.provenance["optimizations"] == {"prefix_sharing": "used"}
    for row, value in zip(acts[acts.sites[0]], values, strict=True):
        _, expected = run_reference(model, prompts[0], [tlp.Patch(value).at(site, pos=-3)], acts.sites)
        assert_allclose(np.asarray(row), expected[acts.sites[0]][-1], **TOLERANCE)


# Mamba and Qwen3.5 have recurrent layers. GPT-Neo applies its window by column, which packing would change.
BATCHED_ARCHITECTURES = ["Qwen3.5", "Mamba", "GPT-Neo"]
VARIATIONS = {
    "Gemma 4 with shared keys": (
        "Gemma 4",
        {
            "num_hidden_layers": 5,
            "num_kv_shared_layers": 2,
            "layer_types": ["sliding_attention", "full_attention"] * 2 + ["full_attention"],
        },
    ),
    # The window is longer than every prompt of a self-test.
    "GPT-Neo with a long window": ("GPT-Neo", {"window_size": 50}),
}


@cache
def build_architecture(name):
    base_name, overrides = VARIATIONS.get(name, (name, {}))
    return build_bridge(build_reference(base_name, 50, **overrides))


@requires_latest_release
@pytest.mark.parametrize("name", [*(name for name in ARCHITECTURES if name != "BERT"), *VARIATIONS])
def test_architecture_takes_its_expected_path_and_matches_the_reference(name):
    model = build_architecture(name)
    prompts = make_tree_prompts(3, prompt_count=4, prefix_length=52)
    if "NTK" in name:
        # Only prompts of one length have the same frequencies.
        prompts = [prompts[0][:-4] + prompt[-4:] for prompt in prompts]
    last_layer = len(model.blocks) - 1
    standing = [TanhEdit().at("blocks.0.hook_resid_post", pos=slice(-4, None))]
    variants = [
        [tlp.Steer(VECTOR).at(f"blocks.{layer}.hook_resid_{side}", pos=pos)]
        for layer, side, pos in [(0, "pre", 2), (last_layer, "pre", -3), (last_layer, "post", -1)]
    ]
    is_packed = VARIATIONS.get(name, [name])[0] not in BATCHED_ARCHITECTURES
    assert (check_extraction(model, prompts, RESID)["prefix_sharing"] == "used") == is_packed
    check_variants(model, prompts, variants, standing, lambda: tlp.editing(model, standing))
    provenance = get_provenance(model, prompts)
    # Granite rescales its logits.
    assert (provenance["path"] == "packed") == (is_packed and name != "Granite")
    assert (provenance["optimizations"]["batched_variants"] == "used") == (name != "Granite")


def make_few_shot_prompts(prompt_count):
    return [[*range(3, 63), 100 + index, 7, 8, 9] for index in range(prompt_count)]


def test_each_distinct_token_runs_once_in_extraction_and_sweeps(model):
    prompts = make_few_shot_prompts(17)
    site = f"blocks.{LAYER_COUNT - 1}.hook_resid_post"
    acts = tlp.extract(model, prompts, site)
    variants = [[tlp.Ablate().at(site, pos=-1)]]
    tlp.run_variants(model, prompts, variants, metric=METRIC)
    with record_passes(model) as passes:
        tlp.extract(model, prompts, site)
        tlp.run_variants(model, prompts, variants, metric=METRIC)
    assert count_tokens(passes) == 2 * (60 + 17 * 4)
    assert acts.provenance["optimizations"] == {"prefix_sharing": "used"}


def test_monitor_scan_shares_prefixes_and_gives_the_unshared_scores(model):
    site = f"blocks.{LAYER_COUNT - 1}.hook_resid_post"
    acts = tlp.extract(model, tlp.read_example().texts[:16], site, groups=np.arange(16), labels=np.arange(16) % 2)
    monitor = tlp.Monitor(tlp.LinearProbe(C=0.1).fit(acts[site], acts.rows["label"]), acts)
    prompts = make_tree_prompts(4, prefix_length=40)
    with record_passes(model) as passes:
        actual = monitor.scan(model, prompts, pos="all").table
    with tlp.disable_optimizations():
        expected = monitor.scan(model, prompts, pos="all").table
    assert count_tokens(passes) <= PrefixTree(prompts).node_count + 2
    assert_frame_equal(actual, expected, **TOLERANCE)


def test_switch_gives_full_passes_and_equal_values(model):
    prompts = make_few_shot_prompts(5)
    variants = [[tlp.Steer(VECTOR, strength).at("blocks.1.hook_resid_pre", pos=-1)] for strength in (1, 2)]
    with tlp.disable_optimizations():
        with record_passes(model) as passes:
            check_variants(model, prompts, variants)
        provenance = get_provenance(model, prompts)
        extraction = check_extraction(model, prompts, RESID)
    assert passes[:3] == [(5, 64)] * 3
    assert provenance["path"] == "plain: optimizations are disabled"
    assert {*provenance["optimizations"].values(), *extraction.values()} == {"not used: optimizations are disabled"}
    assert get_provenance(model, prompts)["path"] == "packed"


def test_opaque_hook_sees_whole_prompts(model):
    standing = [("blocks.0.hook_mlp_out", lambda x, hook: x + x.cumsum(1) / 10)]
    prompts = make_few_shot_prompts(5)
    optimizations = check_extraction(model, prompts, RESID, standing, lambda: tlp.editing(model, standing))
    assert optimizations == {"prefix_sharing": "not used: the model has hooks attached"}


def test_nan_does_not_reach_other_prompts_of_a_tree(build_model):
    model, prompts = build_model(), make_few_shot_prompts(6)
    with torch.no_grad():
        model.embed.W_E[104] = torch.nan
    with pytest.raises(ValueError, match="for example 4"):
        tlp.extract(model, prompts, "blocks.1.hook_resid_post")


def test_resumed_store_has_the_rows_of_an_unbroken_run(model, tmp_path):
    prompts = make_few_shot_prompts(40)
    expected = tlp.extract(model, prompts, RESID, batch_tokens=90)
    assert expected.provenance["optimizations"] == {"prefix_sharing": "used"}
    with interrupt_after(model, 4), pytest.raises(KeyboardInterrupt):
        tlp.extract(model, prompts, RESID, batch_tokens=90, store=tmp_path / "rows")
    resumed = tlp.extract(model, prompts, RESID, batch_tokens=90, store=tmp_path / "rows")
    assert all(torch.equal(resumed[site], expected[site]) for site in expected)


def test_patching_skips_equal_embeddings_and_unread_tokens_of_the_last_block(model):
    clean = torch.arange(3, 15)[None]
    corrupt = clean.index_fill(1, torch.tensor(2), 40)
    tlp.patch_sweep(model, clean, corrupt, PRE, metric=METRIC, pos="each")
    with record_passes(model) as passes:
        result = tlp.patch_sweep(model, clean, corrupt, "blocks.0.hook_resid_pre", metric=METRIC, pos="each")
    # One pass for both prompts, and one for the only patch that changes an embedding.
    assert len(passes) == 2 and count_tokens(passes) <= 2 * 12 + 10
    assert_allclose(result.table["effect"], np.arange(12) == 2, atol=1e-4)


def test_pass_size_does_not_grow_with_the_number_of_variants(model):
    def get_largest_pass(variant_count):
        variants = [[tlp.Steer(VECTOR).at("blocks.1.hook_resid_pre", pos="all")]] * variant_count
        with record_passes(model) as passes:
            tlp.run_variants(model, [list(range(3, 35))], variants, metric=tlp.KL(pos="all"), memory=2_000_000)
        return max(count_tokens([shape]) for shape in passes)

    get_largest_pass(1)
    assert 32 < get_largest_pass(12) == get_largest_pass(48) < 12 * 32


def test_long_variant_is_split_by_example_and_the_prefix_still_runs_once(model):
    prompts = make_few_shot_prompts(30)
    site = "blocks.0.hook_resid_post"
    variants = [[tlp.Steer(VECTOR, strength).at(site, pos="all")] for strength in (1, 2)]
    options = {"metric": METRIC, "memory": 6_000_000}
    tlp.run_variants(model, prompts, [], **options)
    with record_passes(model) as passes:
        tlp.run_variants(model, prompts, [], **options)
    assert len(passes) == 1 and count_tokens(passes) < 200
    with record_passes(model, layer=1) as passes:
        tlp.run_variants(model, prompts, variants, **options)
    assert max(count_tokens([shape]) for shape in passes) < 30 * 64 / 3
    check_variants(model, prompts, variants, memory=options["memory"])


def test_nan_in_one_part_of_a_split_variant_stays_in_its_example(model):
    prompts = make_few_shot_prompts(30)
    offsets = torch.randn(30, WIDTH, generator=torch.Generator().manual_seed(0))
    offsets[20] = torch.nan

    class AddPerExample(tlp.Edit):
        def apply(self, x):
            return x + offsets[self.examples]

        def for_place(self, place):
            edit = AddPerExample()
            edit.examples = place.example
            return edit

    site = "blocks.0.hook_resid_post"
    variants = [[AddPerExample().at(site, pos="all")]]
    with tlp.disable_optimizations():
        expected = tlp.run_variants(model, prompts, variants, metric=METRIC)
    actual = tlp.run_variants(model, prompts, variants, metric=METRIC, memory=4_000_000)
    assert np.flatnonzero(np.isnan(actual[0])).tolist() == [20]
    assert_allclose(actual, expected, **TOLERANCE)


class SynchronizationCounter(TorchFunctionMode):
    """Counts the calls that would wait for an accelerator."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        is_host_index = name in ("__getitem__", "__setitem__") and any(
            isinstance(index, np.ndarray) for index in (args[1] if isinstance(args[1], tuple) else [args[1]])
        )
        self.count += is_host_index or name in ("cpu", "item", "nonzero", "__bool__", "__int__", "__float__")
        return func(*args, **kwargs or {})


def test_synchronizing_calls_do_not_grow_with_the_number_of_writes(model):
    def count_calls(site_count):
        names = ["hook_resid_pre", "attn.hook_z", "hook_attn_out", "hook_mlp_out"][:site_count]
        hooks = [TanhEdit().at(f"blocks.{layer}.{name}", pos=-1) for layer in range(LAYER_COUNT) for name in names]
        with SynchronizationCounter() as counter:
            tlp.run_variants(model, [[3, 4, 5]], [hooks], metric=METRIC)
        return counter.count

    count_calls(4)
    assert 0 < count_calls(2) == count_calls(4)


def test_synchronizing_calls_of_extraction_do_not_grow_with_the_site_count(model):
    def count_calls(prompts, names):
        with SynchronizationCounter() as counter:
            tlp.extract(model, prompts, [f"blocks.*.{name}" for name in names])
        # The final check of each site's rows reads the host.
        return counter.count - len(names) * LAYER_COUNT

    for prompts in (make_few_shot_prompts(8), [[3, 4, 5], [6, 7, 8]]):
        counts = [count_calls(prompts, ["hook_resid_post", "hook_mlp_out"][:count]) for count in (1, 1, 2)]
        assert counts[1] == counts[2]


@requires_latest_release
@settings(max_examples=8)
@given(
    name=st.sampled_from(["Qwen3.5", "BERT"]),
    edits=st.lists(
        st.tuples(
            st.integers(0, 1),
            st.sampled_from(["hook_resid_pre", "hook_resid_post", "hook_mlp_out"]),
            st.sampled_from([1, 5, -2, -1, "all"]),
        ),
        min_size=2,
        max_size=6,
    ),
    read_position=st.sampled_from([3, -2]),
)
def test_batched_variants_match_full_passes(name, edits, read_position):
    model = build_architecture(name)
    ids, mask = pad_prompts(make_tree_prompts(5, prompt_count=3, prefix_length=7))
    hooks = [TanhEdit().at(f"blocks.{layer}.{hook_name}", pos=pos) for layer, hook_name, pos in edits]
    variants = [*([hook] for hook in hooks), hooks[:2]]
    options = {"metric": tlp.KL(pos=read_position), "attention_mask": mask}
    with open_runner(model, []) as runner:
        assert runner.optimizations["batched_variants"] == "used"
    with tlp.disable_optimizations():
        expected = tlp.run_variants(model, ids, variants, **options)
    assert_allclose(tlp.run_variants(model, ids, variants, **options), expected, **TOLERANCE)


@requires_latest_release
def test_patch_before_the_first_differing_token_changes_a_bidirectional_model():
    model, site = build_architecture("BERT"), "blocks.0.hook_resid_post"
    clean, corrupt = [3, 4, 5, 6], [3, 4, 5, 7]

    def compute_logit_diff(logits):
        return logits[:, -1, 5] - logits[:, -1, 9]

    result = tlp.patch_sweep(model, [clean], [corrupt], site, metric=compute_logit_diff, pos=1)
    patch = tlp.Patch(run_reference(model, clean, sites=[site])[1][site][1]).at(site, pos=1)
    assert result.table["change"].item() != 0
    assert_allclose(result.table["value"], run_reference(model, corrupt, [patch])[0], atol=1e-5)


@requires_latest_release
def test_recurrent_model_runs_its_mlp_only_on_tokens_that_change_the_result():
    layer_types = ["full_attention", "linear_attention", "linear_attention"]
    model = build_bridge(build_reference("Qwen3.5", 50, num_hidden_layers=3, layer_types=layer_types))
    token_counts = []
    variants = [[TanhEdit().at("blocks.1.hook_resid_pre", pos=-3)]]
    check_variants(model, [list(range(3, 15))], variants)
    with ExitStack() as stack:
        for block in model.blocks:
            projection = block.mlp.out.original_component

            def count_inputs(x, call=projection._call_impl):
                token_counts.append(x.shape[1])
                return call(x)

            patch_attribute(stack, projection, "_call_impl", count_inputs)
        tlp.run_variants(model, [list(range(3, 15))], variants, metric=METRIC)
    assert token_counts == [12, 12, 12, 3, 1]


def test_clean_and_corrupt_prompts_run_their_common_prefix_once(model):
    clean = make_few_shot_prompts(3)
    corrupt = [[*prompt[:-3], 20] for prompt in clean]
    site = f"blocks.{LAYER_COUNT - 1}.hook_resid_post"
    tlp.patch_sweep(model, clean, corrupt, site, metric=METRIC, pos=-1)
    with record_passes(model) as passes:
        result = tlp.patch_sweep(model, clean, corrupt, site, metric=METRIC, pos=-1)
    assert count_tokens(passes) == 60 + 3 * (4 + 1)
    assert result.provenance["optimizations"]["prefix_sharing"] == "used"


@settings(max_examples=4)
@given(seed=st.integers(0, 1000), prefix_length=st.sampled_from([3, 24]), layer=st.integers(0, LAYER_COUNT - 1))
def test_pairs_in_one_pass_match_the_reference(family_model, seed, prefix_length, layer):
    prompts = make_tree_prompts(seed, prompt_count=4, prefix_length=prefix_length)
    site = f"blocks.{layer}.hook_resid_pre"
    (clean, clean_mask), (corrupt, corrupt_mask) = pad_prompts(prompts[:2]), pad_prompts(prompts[2:])
    options = {"metric": METRIC, "pos": -2, "clean_mask": clean_mask, "corrupt_mask": corrupt_mask}
    actual = tlp.patch_sweep(family_model, clean, corrupt, site, **options).examples
    for example, (source, target) in enumerate(zip(prompts[:2], prompts[2:], strict=True)):
        source_value, activations = run_reference(family_model, source, sites=[site])
        patched_value, _ = run_reference(family_model, target, [tlp.Patch(activations[site][-2]).at(site, pos=-2)])
        expected = [source_value, run_reference(family_model, target)[0], patched_value]
        assert_allclose(actual.loc[example, ["clean", "corrupt", "value"]].astype(float), expected, **TOLERANCE)


@given(seed=st.integers(0, 1000), prefix_length=st.sampled_from([1, 8, 40]))
def test_each_example_of_a_group_owns_exactly_the_keys_of_its_prefix(seed, prefix_length):
    prompts = make_tree_prompts(seed, prompt_count=10, prefix_length=prefix_length)
    token_index = PrefixTree(prompts).node_index
    generator = np.random.default_rng(seed)
    slot_counts = generator.integers(0, 8, len(prompts))
    lengths = np.array([max(0, len(prompt) - generator.integers(1, 9)) for prompt in prompts]) * (slot_counts > 0)
    groups = group_examples(token_index, lengths, slot_counts, row_width=16)
    for example, (group, length) in enumerate(zip(groups.group, lengths, strict=True)):
        is_visible = groups.is_own[example] & (groups.positions[group] < length)
        assert groups.tokens[group, is_visible].tolist() == token_index[example, :length].tolist()
        assert groups.positions[group, is_visible].tolist() == list(range(length))


def test_variants_of_prompts_with_a_common_prefix_share_a_row(family_model):
    prompts = make_few_shot_prompts(6)
    standing = [TanhEdit().at("blocks.1.hook_mlp_out", pos=-1)]
    variants = [[tlp.Steer(VECTOR).at(f"blocks.{layer}.hook_resid_pre", pos=pos)] for layer, pos in ((0, -2), (1, -1))]
    check_variants(family_model, prompts, variants, standing, lambda: tlp.editing(family_model, standing))
    with record_passes(family_model) as passes:
        tlp.run_variants(family_model, prompts, variants, metric=METRIC)
    assert passes[-1] == (1, 6 * 3)
