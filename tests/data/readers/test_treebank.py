import conllu
import pytest

import tl_probing as tlp


def format_word(word_id, form, upos="X", feats="_", misc="_"):
    return f"{word_id}\t{form}\t_\t{upos}\t_\t{feats}\t0\troot\t_\t{misc}\n"


FIRST = (
    "# text = I can't go.\n"
    + format_word(1, "I", "PRON", "Case=Nom|Number=Sing")
    + format_word("2-3", "can't", "_")
    + format_word(2, "ca", "AUX")
    + format_word(3, "n't", "PART")
    + format_word("3.1", "really", "ADV")
    + format_word(4, "go", "VERB", misc="SpaceAfter=No")
    + format_word(5, ".", "PUNCT")
)
SECOND = "# text = Dogs bark\n" + format_word(1, "Dogs", "NOUN", "Number=Plur") + format_word(2, "bark", "VERB")
TREEBANK = f"{FIRST}\n{SECOND}\n"


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "bank.conllu").write_bytes(content if isinstance(content, bytes) else content.encode())
        return tlp.read_conllu(tmp_path / "bank.conllu", **options)

    return read


def get_spans(examples):
    return [examples.texts[row.example][row.start : row.end] for row in examples.rows.itertuples()]


EQUIVALENT_FILES = {
    "plain": TREEBANK,
    "bom": "\ufeff" + TREEBANK,
    "crlf": TREEBANK.replace("\n", "\r\n"),
    "no final newline": TREEBANK.rstrip(),
    "extra blank lines": f"\n{FIRST}\n \n\n{SECOND}",
    "joined files": f"{FIRST}\n\ufeff{SECOND}",
    "no text comments": "\n".join(line for line in TREEBANK.split("\n") if not line.startswith("#")),
}


@pytest.mark.parametrize("form", EQUIVALENT_FILES)
def test_read_conllu_ignores_file_layout(read, form):
    examples = read(EQUIVALENT_FILES[form])
    assert examples.texts == ["I can't go.", "Dogs bark"]
    assert get_spans(examples) == examples.rows["text"].tolist() == ["I", "ca", "n't", "go", ".", "Dogs", "bark"]
    assert examples.rows["label"].tolist() == ["PRON", "AUX", "PART", "VERB", "PUNCT", "NOUN", "VERB"]
    assert examples.rows["group"].tolist() == [0] * 5 + [1] * 2


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            "# text = du pain\n"
            + format_word("1-2", "du")
            + format_word(1, "de")
            + format_word(2, "le")
            + format_word(3, "pain"),
            "du|du|pain",
        ),
        ("# text = 10\u00a0000 ans\n" + format_word(1, "10 000") + format_word(2, "ans"), "10\u00a0000|ans"),
        ("# text = 我喜欢猫\n" + format_word(1, "我") + format_word(2, "喜欢") + format_word(3, "猫"), "我|喜欢|猫"),
        ("# text = cafe\u0301 noir\n" + format_word(1, "caf\u00e9") + format_word(2, "noir"), "cafe\u0301|noir"),
        (format_word(1, "我", misc="SpaceAfter=No") + format_word("1.1", "也") + format_word(2, "是"), "我|是"),
        (
            "# text = # a = _\n"
            + format_word(1, "#")
            + format_word(2, "a")
            + format_word(3, "=")
            + format_word(4, "_"),
            "#|a|=|_",
        ),
    ],
)
def test_read_conllu_locates_contractions_spaces_and_unspaced_scripts(read, content, expected):
    assert get_spans(read(content)) == expected.split("|")


def test_read_conllu_skips_words_without_feature(read):
    examples = read(TREEBANK, label="number")
    assert examples.rows[["text", "label"]].values.tolist() == [["I", "Sing"], ["Dogs", "Plur"]]
    assert examples.source["unlabelled_words"] == 5


def test_read_conllu_groups_by_document(read):
    examples = read(f"# newdoc id = a\n{SECOND}\n{SECOND}\n# newdoc\n\n{SECOND}", group="document")
    assert examples.rows["group"].tolist() == [0, 0, 0, 0, 1, 1]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "is empty"),
        ("# a comment\n", {}, "no sentences"),
        (TREEBANK.encode("utf-16"), {}, "not UTF-8"),
        (TREEBANK, {"label": "Tense"}, "'Tense'.*upos.*Case, Number"),
        (TREEBANK, {"group": "document"}, "no '# newdoc'"),
        (TREEBANK[:-8], {}, "line 12: .*10 tab-separated"),
        ("\n" + TREEBANK.replace("\t", " "), {}, "line 3: .*10 tab-separated"),
        ("-DOCSTART- -X- -X- O\n\nEU NNP B-NP B-ORG\n", {}, "line 1: .*CoNLL-2003"),
        (FIRST + SECOND, {}, "not numbered"),
        (TREEBANK.replace("Dogs bark", "Cats bark"), {}, "line 10: the word 'Dogs'"),
        (TREEBANK[: TREEBANK.index("2\tbark")], {}, "line 10: .*end before ' bark'"),
    ],
    ids=range(11),
)
def test_read_conllu_error_names_cause(read, content, options, message):
    with pytest.raises(ValueError, match=message):
        read(content, **options)


def test_read_example_locates_words():
    examples = tlp.read_example()
    assert get_spans(examples) == examples.rows["text"].tolist()
    assert examples.rows["label"].nunique() > 10


def test_read_conllu_matches_conllu_library_on_ewt(ewt_directory):
    path = ewt_directory / "en_ewt-ud-dev.conllu"
    sentences = conllu.parse(path.read_text(encoding="utf-8"))
    words = [token for sentence in sentences for token in sentence if isinstance(token["id"], int)]
    examples = tlp.read_conllu(path)
    assert examples.texts == [sentence.metadata["text"] for sentence in sentences]
    assert examples.rows["label"].tolist() == [token["upos"] for token in words]
    assert get_spans(examples) == [token["form"] for token in words]


def test_read_conllu_uses_global_columns_in_every_sentence(read):
    content = "# global.columns = ID UPOS FORM MY:TAG\n1\tNOUN\tDogs\tB\n\n1\tVERB\tGo\tO\n"
    assert read(content).rows[["text", "label"]].values.tolist() == [["Dogs", "NOUN"], ["Go", "VERB"]]
    assert read(content, label="MY:TAG").rows["label"].tolist() == ["B", "O"]


def test_read_conllu_rebuilds_text_from_exact_space_after_attribute(read):
    attributes = ["CorrectSpaceAfter=No", "Gloss=b|SpaceAfter=No", "_"]
    content = "".join(format_word(index + 1, "abc"[index], misc=misc) for index, misc in enumerate(attributes))
    assert read(content).texts == ["a bc"]


def test_read_conllu_skips_whitespace_words(read):
    examples = read("# text = a  b\n" + format_word(1, "a") + format_word(2, " ") + format_word(3, "b"))
    assert examples.rows[["start", "end"]].values.tolist() == [[0, 1], [3, 4]]


def test_read_conllu_keeps_sentence_ids(read):
    assert read(f"# sent_id = 07\n{SECOND}\n# sent_id = 7\n{SECOND}").rows["sent_id"].tolist() == ["07", "07", "7", "7"]
