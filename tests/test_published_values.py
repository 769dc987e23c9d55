"""GPT-2 on UD English EWT, against values measured with independent scripts."""

import pytest

import tl_probing as tlp
from tests.support.tiny_models import requires_latest_release

pytestmark = requires_latest_release

BLOCK_0, BLOCK_6 = "blocks.0.hook_resid_post", "blocks.6.hook_resid_post"


@pytest.fixture(scope="module")
def splits(gpt2, ewt_directory):
    train, test = (
        tlp.read_conllu(ewt_directory / f"en_ewt-ud-{split}.conllu", label="upos") for split in ("dev", "test")
    )
    return tlp.extract(gpt2, train, [BLOCK_0, BLOCK_6]), tlp.extract(gpt2, test[::3], [BLOCK_0, BLOCK_6])


def test_part_of_speech_accuracy_and_selectivity(splits):
    table = tlp.probe_sweep(*splits, C=0.01).table
    assert table["accuracy"].tolist() == pytest.approx([0.912, 0.942], abs=0.01)
    # The random labels of the most frequent words change the control accuracy by 0.01 to 0.02.
    assert table["control_accuracy"].tolist() == pytest.approx([0.711, 0.625], abs=0.03)


def test_part_of_speech_erasure_raises_loss_more_if_bos_is_edited(gpt2, splits):
    train, test = splits
    eraser = tlp.leace(train[BLOCK_6], train.rows["label"])
    texts = test.texts[::4]
    # Like the loss of TransformerLens, this includes the prediction at BOS.
    variants = [[], [eraser.at(BLOCK_6, pos="all")], [eraser.at(BLOCK_6, pos=slice(0, None))]]
    unedited, without_bos, with_bos = tlp.run_variants(gpt2, texts, variants, metric=tlp.Loss(pos=slice(0, None))).mean(
        1
    )
    assert without_bos - unedited == pytest.approx(0.20, abs=0.1)
    assert with_bos - unedited > 3 * (without_bos - unedited)
