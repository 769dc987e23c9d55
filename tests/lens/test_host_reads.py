"""On a GPU, each read of a tensor's values waits for every queued kernel."""

import pytest
import torch

import tl_probing as tlp
from tests.support.accelerator import record_host_reads
from tests.support.tiny_models import RESID, TEXTS
from tl_probing.artifacts.digest import compute_digest
from tl_probing.lens.fingerprint.model_description import describe_model

SITE = "blocks.1.hook_resid_post"
TOKENS = torch.arange(1, 61)[None]


@pytest.mark.parametrize("identify", [describe_model, compute_digest])
def test_all_weights_are_read_in_one_transfer(model, identify, monkeypatch):
    # The digest hashes each part of that transfer, which is on the host by then.
    monkeypatch.setattr("tl_probing.artifacts.digest.compute_tensor_checksum", lambda tensor: "")
    with record_host_reads() as reads:
        identify(model)
    assert reads.count("cpu") == 1
    assert len(reads) < len(list(model.parameters())) / 2


@torch.no_grad()
def test_reads_in_a_pass_do_not_grow_with_weights_or_fitted_edits(model):
    acts = tlp.extract(model, TEXTS, RESID, labels=[0, 1, 0, 1])
    hooks = [tlp.leace(acts[site], acts.rows["label"]).at(site, pos=-1) for site in acts]
    counts = []
    with record_host_reads() as reads:
        for hook_count in (1, 1, len(hooks)):
            reads.clear()
            model.run_with_hooks(TOKENS, fwd_hooks=hooks[:hook_count])
            counts.append(len(reads))
    # The first pass identifies the model. In the others, the hooks share the reads that locate the tokens.
    assert counts[1] == counts[2] < len(list(model.parameters())) / 2


def test_fused_attention_reads_no_mask_of_a_short_prompt(model):
    with record_host_reads() as reads:
        tlp.extract(model, TOKENS, SITE)
    assert "equal" not in reads
