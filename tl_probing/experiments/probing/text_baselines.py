"""Classifiers that read the input text, and no activation."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.sparse import csr_array, vstack
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_union
from sklearn.preprocessing import SplineTransformer

from tl_probing.activations.settings import ExtractionSettings
from tl_probing.data.columns import normalize_text
from tl_probing.data.texts import find_word_marks
from tl_probing.experiments.probing.task import ProbingTask
from tl_probing.experiments.splitting import RowSubset
from tl_probing.probes.probe import find_best_row

TEXT_BASELINES = ("bag of words", "length")

_PENALTIES = (0.1, 1.0, 10.0, 100.0, 1000.0)
_KNOT_COUNT = 8
# A Thai, kana or Han character is a word, because these scripts have no spaces. So is a punctuation mark.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"


class TextFeatures(NamedTuple):
    """The features of the training rows and of each test set. Only the former set the vocabulary and the scaling."""

    fit: csr_array
    tests: list[csr_array]


class _RowText(NamedTuple):
    """What a baseline reads of one row. `current` is its word or token, if the label belongs to that."""

    words: list[str]
    character_count: int
    current: str | None = None


def build_text_features(name: str, fit: RowSubset, tests: Sequence[RowSubset]) -> TextFeatures:
    """Compute the features of the baseline `name`."""
    compute_features = _compute_length_features if name == "length" else _compute_word_features
    fit_features, *test_features = compute_features([fit, *tests])
    return TextFeatures(fit_features, test_features)


def predict_from_text(
    task: ProbingTask, features: TextFeatures, is_balanced: bool
) -> list[Float[np.ndarray, "test_row classes"]]:
    """Return each test set's log-probabilities under the logistic regression with the best dev accuracy."""

    def predict(is_training: np.ndarray, C: float, x: csr_array) -> np.ndarray:
        codes = task.codes[is_training]
        present = np.unique(codes)
        probabilities = np.zeros((x.shape[0], len(task.classes)))
        probabilities[:, present] = 1
        if len(present) > 1:
            # With a weak penalty, the default L-BFGS solver stops far from the optimum.
            model = LogisticRegression(solver="newton-cg", class_weight="balanced" if is_balanced else None)
            # Row weights act as the parameter C, whose name depends on the release of scikit-learn.
            model.fit(features.fit[is_training], codes, sample_weight=np.full(len(codes), C))
            probabilities[:, present] = model.predict_proba(x)
        return np.log(probabilities.clip(np.finfo(float).tiny))

    dev_codes = np.concatenate([task.codes[fold] for fold in task.dev_folds])
    weights = 1 / np.bincount(task.codes)[dev_codes] if is_balanced else None
    scores = []
    for C in _PENALTIES:
        log_probabilities = np.concatenate([predict(~fold, C, features.fit[fold]) for fold in task.dev_folds])
        row_scores = log_probabilities.argmax(axis=1) == dev_codes, -log_probabilities[range(len(dev_codes)), dev_codes]
        scores.append(np.average(row_scores, axis=1, weights=weights))
    best_penalty = _PENALTIES[find_best_row(*np.transpose(scores))]
    log_probabilities = predict(np.ones(len(task.codes), dtype=bool), best_penalty, vstack(features.tests))
    return np.split(log_probabilities, np.cumsum([x.shape[0] for x in features.tests[:-1]], dtype=int))


def _compute_length_features(subsets: list[RowSubset]) -> list[csr_array]:
    lengths = [np.log1p([(len(text.words), text.character_count) for text in _read_rows(rows)]) for rows in subsets]
    is_varying = np.ptp(lengths[0], axis=0) > 0
    if not is_varying.any():
        return [csr_array((len(rows), 1)) for rows in subsets]
    # Splines can express any smooth dependence on the length, such as a class of medium texts.
    splines = SplineTransformer(_KNOT_COUNT).fit(lengths[0][:, is_varying])
    return [csr_array(splines.transform(x[:, is_varying])) for x in lengths]


def _compute_word_features(subsets: list[RowSubset]) -> list[csr_array]:
    vectorizer = make_union(
        TfidfVectorizer(analyzer=lambda text: text.words, sublinear_tf=True),
        CountVectorizer(analyzer=lambda text: [text.current or ""]),
    )
    fit_texts, *test_texts = (list(_read_rows(rows)) for rows in subsets)
    return list(map(csr_array, [vectorizer.fit_transform(fit_texts), *map(vectorizer.transform, test_texts)]))


def _read_rows(subset: RowSubset) -> Iterator[_RowText]:
    """Yield each row's whole text or, if words or tokens have the labels, its text up to the row's word or token."""
    acts = subset.acts
    rows = subset.rows
    pattern = re.compile(rf"(?:[^\W{_UNSPACED}][{find_word_marks(acts.texts)}]*)+|\S")

    def split_words(text: str) -> list[str]:
        return pattern.findall(normalize_text(text)) or [""]

    if ExtractionSettings.from_provenance(acts.provenance).unit == "word":
        for example, word, end in zip(rows["example"], rows["text"], rows["end"], strict=True):
            yield _RowText(split_words(acts.texts[example][:end]), end, word)
    elif acts.token_ids is not None and acts.provenance["data"].get("token_labels"):
        tokens = [list(map(str, ids[ids >= 0].tolist())) for ids in acts.token_ids.numpy()]
        for example, position in zip(rows["example"], rows["position"], strict=True):
            yield _RowText(tokens[example][: position + 1], 0, tokens[example][position])
    else:
        words = {example: split_words(acts.texts[example]) for example in rows["example"].unique()}
        for example in rows["example"]:
            yield _RowText(words[example], len(acts.texts[example]))
