"""Choosing the word for each node. Every word is one token, with its leading space."""

from collections.abc import Mapping, Sequence
from typing import Literal, get_args

lazy from transformers import PreTrainedTokenizerBase

from tl_probing.data.arguments import require_choice
from tl_probing.lens.positions.tokenizer_calls import call_tokenizer

Vocabulary = Literal["disjoint", "overlapping", "shared"]

_OVERLAP_WORD_COUNT = 3

# The grid of Park et al. (2025), by rows.
PARK_WORDS = "apple bird car egg house milk plane opera box sand sun mango rock math code phone"

# Common nouns, ordered so that adjacent words are semantically unrelated.
FALLBACK_WORDS = """
    river chair gold horse music bread clock snow doctor wheel garden paper shirt island fire camera
    lemon tower fish pencil storm king bottle train forest salt window dance knife moon coffee bridge
    wolf letter engine grass piano hat ocean cheese mirror soldier cloud key farm silver tooth boat
    candle desert book rabbit sugar castle rope movie winter nose truck flower coin teacher wall rice
    planet shoe lion radio valley butter flag hammer baby lake ticket bone church oil jacket tree
    robot soup mountain pillow judge glass snake market rain guitar door potato pilot beach needle cat
    museum honey ladder star wine helmet village mouse steel map cake thunder nurse fence cotton game
"""


def find_token_id(tokenizer: PreTrainedTokenizerBase, word: str) -> int | None:
    """Return the token id of `word` after a space, or None unless it is a single known token."""

    def encode(text: str) -> list[int]:
        return call_tokenizer(tokenizer, text, add_special_tokens=False)["input_ids"]

    # Some SentencePiece tokenizers give a leading space a separate token at the start of a text only.
    prefix, with_word = encode("the"), encode(f"the {word}")
    is_one_token = with_word[:-1] == prefix and tokenizer.decode(with_word[-1:]).strip() == word
    return with_word[-1] if is_one_token else None


def choose_words(
    sizes: Mapping[str, int],
    tokenizer: PreTrainedTokenizerBase,
    vocabulary: Vocabulary,
    candidates: Sequence[str] | None,
) -> dict[str, list[str]]:
    """Assign a word to each node of each graph, from `candidates` or else from the built-in list."""
    word_indices = _assign_word_indices(sizes, vocabulary)
    word_count = 1 + max(map(max, word_indices.values()))
    words = _list_single_token_words(tokenizer, word_count) if candidates is None else list(candidates)
    if len(words) < word_count:
        source = "this tokenizer has" if candidates is None else "words has"
        raise ValueError(
            f"These graphs need {word_count} single-token words under the {vocabulary} condition, and {source} only "
            f"{len(words)}. Pass enough as words=[...], or use smaller graphs."
        )
    if len(set(words)) < len(words):
        raise ValueError(f"The word {max(words, key=words.count)!r} is given more than once.")
    return {name: [words[index] for index in indices] for name, indices in word_indices.items()}


def _assign_word_indices(sizes: Mapping[str, int], vocabulary: Vocabulary) -> dict[str, list[int]]:
    """Return each node's index into a single list of words."""
    require_choice("vocabulary", vocabulary, get_args(Vocabulary))
    smallest = min(sizes.values())
    if vocabulary == "overlapping" and smallest < _OVERLAP_WORD_COUNT:
        raise ValueError(f"Graphs that overlap in {_OVERLAP_WORD_COUNT} words need at least that many nodes each.")
    shared_nodes = {
        "disjoint": range(0),
        "overlapping": [index * smallest // _OVERLAP_WORD_COUNT for index in range(_OVERLAP_WORD_COUNT)],
        "shared": range(max(sizes.values())),
    }[vocabulary]
    indices_by_node: dict[tuple[str | None, int], int] = {}
    return {
        name: [
            indices_by_node.setdefault((None if node in shared_nodes else name, node), len(indices_by_node))
            for node in range(size)
        ]
        for name, size in sizes.items()
    }


def _list_single_token_words(tokenizer: PreTrainedTokenizerBase, word_count: int) -> list[str]:
    """Replace each multi-token word with a fallback at the same index, so the other words keep their nodes."""
    fallbacks = (word for word in FALLBACK_WORDS.split() if find_token_id(tokenizer, word) is not None)
    primary = [
        word if find_token_id(tokenizer, word) is not None else next(fallbacks, None) for word in PARK_WORDS.split()
    ]
    return [word for word in (*primary, *fallbacks) if word is not None][:word_count]
