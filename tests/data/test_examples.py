import numpy as np
import pandas as pd
import pytest

from tl_probing import Examples
from tl_probing.data.columns import find_column


def test_from_words_locates_words_in_joined_text():
    examples = Examples.from_words([["New York", "is"], ["big"]], [["N", "V"], ["A"]])
    assert examples.texts == ["New York is", "big"]
    assert examples.unit == "word"
    columns = examples.rows[["example", "label", "start", "end"]]
    assert columns.values.tolist() == [[0, "N", 0, 8], [0, "V", 9, 11], [1, "A", 0, 3]]


def test_split_into_words_separates_punctuation_and_clitics():
    words = Examples.split_into_words(["Zoë's dog can't, really."]).rows["text"].tolist()
    assert words == ["Zoë", "'s", "dog", "ca", "n't", ",", "really", "."]


def test_from_frame_ignores_index():
    frame = pd.DataFrame({"Text": ["a", "b"], "label": [1, 0], "start": [5, 6], "year": [7, 8]}, index=[1, 0])
    examples = Examples.from_frame(frame)
    assert examples.rows[["text", "label", "year"]].values.tolist() == [["a", 1, 7], ["b", 0, 8]]
    assert examples.unit == "text"


@pytest.mark.parametrize(
    ("index", "words", "example_indices", "groups"),
    [
        (slice(1, None), "cde", [0, 1, 1], [1, 2, 2]),
        ([2, 0, 2], "deabde", [0, 0, 1, 1, 2, 2], [2, 2, 0, 0, 2, 2]),
        (np.array([False, True, False]), "c", [0], [1]),
        (pd.Series([1, 0, 1]), "abde", [0, 0, 1, 1], [0, 0, 2, 2]),
    ],
)
def test_subset_renumbers_texts_and_keeps_groups(index, words, example_indices, groups):
    subset = Examples.from_words([["a", "b"], ["c"], ["d", "e"]])[index]
    assert "".join(subset.texts[row.example][row.start : row.end] for row in subset.rows.itertuples()) == words
    assert subset.rows["example"].tolist() == example_indices
    assert subset.rows["group"].tolist() == groups


@pytest.mark.parametrize(
    ("create_examples", "message"),
    [
        (lambda: Examples.from_texts([]), "no texts"),
        (lambda: Examples.from_texts(["a", None]), "Example 1"),
        (lambda: Examples.from_texts(["a", "b"], [1]), "2 texts"),
        (lambda: Examples.from_texts(["a", "b"], ["x", float("nan")]), "label is missing.*row 1"),
        (lambda: Examples.from_texts(["a", "b"], groups=[None, 1]), "group is missing.*row 0"),
        (lambda: Examples.from_words([["a", "b"]], [[1]]), "2 words but 1 labels"),
    ],
)
def test_examples_rejects_inconsistent_input(create_examples, message):
    with pytest.raises(ValueError, match=message):
        create_examples()


def test_split_into_words_keeps_combining_marks():
    words = ["नमस्ते", "cafe\u0301", "\u2764\ufe0f", "!"]
    assert Examples.split_into_words(" ".join(words)).rows["text"].tolist() == words


@pytest.mark.parametrize("arguments", [({"a", "b"}, [0, 1]), (["a", "b"], {0, 1}), (["a", "b"], None, {0, 1})])
def test_from_texts_rejects_sets(arguments):
    with pytest.raises(TypeError, match="must be an ordered sequence"):
        Examples.from_texts(*arguments)


def test_from_texts_requires_series_to_share_index():
    frame = pd.DataFrame({"text": [*"abc"], "label": [0, 1, 2]})
    shuffled = frame.iloc[[2, 0, 1]]
    assert Examples.from_texts(shuffled["text"], shuffled["label"]).rows["label"].tolist() == [2, 0, 1]
    with pytest.raises(ValueError, match="texts and labels are Series with different indices"):
        Examples.from_texts(shuffled["text"], frame["label"])


def test_from_frame_renames_reserved_columns():
    columns = {"text": "a", "truth": 1, "city": "x", "label": 2, "group": 3, "example": 4, "position": 5, "start": 6}
    rows = Examples.from_frame(pd.DataFrame([columns]), label="truth", group="city").rows
    assert rows.iloc[0].to_dict() == {
        **{"example": 0, "text": "a", "label": 1, "group": "x", "truth": 1, "city": "x"},
        **{"input_label": 2, "input_group": 3, "input_example": 4, "input_position": 5, "input_start": 6},
    }
    assert find_column("position", ["position", *rows.columns]) == "input_position"


def test_from_frame_does_not_group_by_label_column_named_group():
    frame = pd.DataFrame({"text": [*"abc"], "group": ["control", "treated", "control"]})
    assert Examples.from_frame(frame, label="group").rows["group"].tolist() == [0, 1, 2]
