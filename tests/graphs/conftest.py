import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support import graph_models
from tl_probing.graphs import GraphTask, grid, ring
from tl_probing.graphs.task.vocabulary import FALLBACK_WORDS, PARK_WORDS


@pytest.fixture(scope="session")
def make_word_tokenizer():
    """Build a tokenizer of the built-in words. Words in `missing_words` are split or mapped to [UNK]."""

    def make(missing_words=()):
        words = [word for word in f"{PARK_WORDS} {FALLBACK_WORDS}".split() if word not in missing_words]
        vocabulary = {token: index for index, token in enumerate(["[UNK]", "the", "man", "##go", "$x$", *words])}
        tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        return PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="[UNK]")

    return make


@pytest.fixture(scope="session")
def make_task(make_word_tokenizer):
    tokenizer = make_word_tokenizer()

    def make(vocabulary="shared", **graphs):
        return GraphTask(graphs or {"grid": grid(4, 4), "ring": ring(16)}, tokenizer, vocabulary)

    return make


@pytest.fixture(scope="session", params=["gpt2", "llama"])
def graph_model(request, model_kind, make_tokenizer, tmp_path_factory):
    """A tiny model that has a token for each word. Its BOS and padding ids are equal."""
    return graph_models.build_graph_model(
        model_kind, request.param, make_tokenizer(), tmp_path_factory.mktemp("tokenizer")
    )


@pytest.fixture(scope="session")
def shared_task(graph_model):
    return GraphTask({"grid": grid(3, 3), "ring": ring(9)}, graph_model.tokenizer, "shared")
