"""Every public function gives equal results for every accepted form of each kind of argument."""

import inspect
from types import SimpleNamespace

import datasets
import numpy as np
import pandas as pd
import pytest
import torch

import tl_probing as tlp
from tests.support.tiny_models import WIDTH

SITE = "blocks.1.hook_resid_post"
SITES = [SITE]
ROW_COUNT = 40
LABELS = [index % 2 for index in range(ROW_COUNT)]
GROUPS = [index // 2 for index in range(ROW_COUNT)]
TEXTS = [f"{group} bees {['fly', 'move the ladder'][label]}" for group, label in zip(GROUPS, LABELS, strict=True)]
OTHER_TEXTS = [f"Not {text} now" for text in TEXTS]
METRIC = tlp.LogitDiff(" the", " a")
STEER = tlp.Steer(torch.linspace(-2, 2, WIDTH))
MLP = tlp.MLPProbe(width=4, n_seeds=1, max_iter=3, C=1.0)
PROBE = tlp.LinearProbe(C=1.0)

KIND_BY_PARAMETER = {
    **dict.fromkeys(("prompts", "data", "texts", "clean", "positive", "yes"), "prompts"),
    **dict.fromkeys(("corrupt", "negative", "no", "target"), "other prompts"),
    **dict.fromkeys(("labels", "y", "train_labels"), "labels"),
    **dict.fromkeys(("sites", "patterns"), "sites"),
    **dict.fromkeys(("pos", "clean_pos"), "pos"),
    **{name: name for name in ("train", "groups", "seed", "rows", "answers")},
}


def make_row_forms(values):
    shifted = pd.Series(values, index=np.arange(len(values)) + 100)
    return [values, tuple(values), np.array(values), torch.tensor(values), pd.Series(values), shifted]


def make_table_forms(texts):
    columns = {"text": texts, "label": LABELS, "group": GROUPS}
    frame = pd.DataFrame(columns, index=np.arange(ROW_COUNT)[::-1])
    return [tlp.Examples.from_texts(texts, LABELS, GROUPS), frame, datasets.Dataset.from_dict(columns)]


def make_token_forms(model, texts):
    ids = [model.to_tokens(text)[0].tolist() for text in texts]
    encoding = model.tokenizer.pad({"input_ids": ids}, padding_side="left", return_tensors="pt")
    padded = model.to_tokens(texts)
    return [padded, padded.numpy(), tlp.tokenize(model, texts), encoding, ids, list(map(torch.tensor, ids))]


def make_prompt_forms(model, texts):
    sequences = [texts, tuple(texts), np.array(texts), pd.Series(texts, index=np.arange(ROW_COUNT)[::-1])]
    return [*sequences, *make_table_forms(texts), *make_token_forms(model, texts)]


@pytest.fixture(scope="module")
def forms(model):
    """For each kind of argument, equivalent values."""
    mask = np.arange(ROW_COUNT) % 3 == 0
    answer_id = model.to_single_token(" the")
    return {
        "prompts": make_prompt_forms(model, TEXTS),
        "other prompts": make_prompt_forms(model, OTHER_TEXTS),
        "train": make_table_forms(TEXTS),
        "labels": make_row_forms(LABELS),
        "groups": make_row_forms(GROUPS),
        "seed": [3, np.int64(3), torch.tensor(3)],
        "sites": [SITE, SITES, tuple(SITES), np.array(SITES)],
        "pos": [
            -1,
            np.int64(-1),
            torch.tensor(-1),
            [-1] * ROW_COUNT,
            torch.full([ROW_COUNT], -1),
            pd.Series([-1] * ROW_COUNT),
        ],
        "rows": [mask, *make_row_forms(mask.tolist()), *make_row_forms(mask.astype(int).tolist()), slice(0, None, 3)],
        "answers": [
            *(" the", [" the"] * ROW_COUNT, pd.Series([" the"] * ROW_COUNT), np.array([" the"] * ROW_COUNT)),
            *(answer_id, [[answer_id]] * ROW_COUNT, *make_row_forms([answer_id] * ROW_COUNT)),
            *(model.to_tokens(" the"), *make_token_forms(model, [" the"] * ROW_COUNT)[:4]),
        ],
    }


@pytest.fixture(scope="module")
def fitted(model):
    acts = tlp.extract(model, TEXTS, SITES, labels=LABELS, groups=GROUPS)
    acts.rows["half"] = acts.rows["group"] % 2
    return SimpleNamespace(
        acts=acts, sweep=tlp.probe_sweep(acts, C=1.0), monitor=tlp.Monitor.fit(acts, SITE, probe=PROBE)
    )


def run_hook(model, pos):
    return model.run_with_hooks(tlp.tokenize(model, TEXTS), fwd_hooks=[STEER.at(SITE, pos=pos)]).detach()


def count_characters(prompts, replies):
    return [len(reply) for reply in replies]


def run_answer_metrics(model, answers):
    metrics = [tlp.LogitDiff(answers, " a"), tlp.LogProb(answers), tlp.ProbabilityMass(answers)]
    return [tlp.run_variants(model, TEXTS, [[]], metric=metric) for metric in metrics]


# The arguments that do not vary. `model`, `acts`, `x` and `site` are passed to every function that requires them.
FUNCTIONS = {
    "amnesic": {"n_controls": 2},
    "capacity_sweep": {"widths": [0], "C": 1.0},
    # The wording determines the label, so centering each one would leave only rounding error.
    "ccs_sweep": {"ccs": tlp.CCS(n_restarts=1), "model": ..., "wording": None},
    "check_erasure": {},
    "control_labels": {"words": TEXTS},
    "diagnose": {"mlp": MLP},
    "edit_sweep": {"edit": STEER, "metric": METRIC, "n_random": 1},
    "extract": {},
    "fit_position_means": {"reference": TEXTS},
    "generate": {"max_new_tokens": 1},
    "generation_sweep": {"edits": {SITE: STEER}, "scorer": count_characters, "max_new_tokens": 1, "n_random": 1},
    "inlp": {},
    "leace": {},
    "mdl": {"probe": PROBE},
    # Shuffles depend on groups, which only a table provides.
    "mean_difference": {"model": ..., "n_shuffled": 0},
    "mean_projection": {},
    "mutual_information": {"probe": PROBE},
    "patch_sweep": {"metric": METRIC},
    "probe_sweep": {"C": 1.0},
    "probe_vectors": {"n_shuffled": 1},
    "ridge_sweep": {},
    "run_variants": {"variants": [[STEER.at(SITE, pos=-1)]], "metric": METRIC},
    # Its hooks apply to any batch, so it takes no per-example positions.
    "scrub": {"pos": np.int64(-1)},
    "sites": {},
    "steer_sweep": {"vectors": {SITE: STEER.vector}, "metric": METRIC, "n_random": 1, "strengths": [1]},
    "tokenize": {},
    "transfer_matrix": {"by": "half", "probe": PROBE},
    "variant_sweep": {"variants": {"steered": [STEER.at(SITE, pos=-1)]}, "metric": METRIC, "n_random": 1},
}
METHODS = {
    "build_hooks": lambda model, sites, pos: tlp.run_variants(
        model, TEXTS, [tlp.build_hooks(model, STEER, sites, pos=pos)], metric=METRIC
    ),
    "Activations.select": lambda acts, rows: acts.select(rows),
    "Activations.select_sites": lambda acts, sites: acts.select_sites(sites),
    "Edit.at": run_hook,
    "Examples.from_texts": lambda labels, groups: tlp.Examples.from_texts(TEXTS, labels, groups).rows,
    "KL": lambda model, pos: tlp.run_variants(model, TEXTS, [[STEER.at(SITE, pos=1)]], metric=tlp.KL(pos)),
    "LinearProbe.fit": lambda x, y, groups, seed: tlp.LinearProbe(C=[0.1, 1.0], seed=seed).fit(x, y, groups).coef_,
    "Monitor.fit": lambda acts, seed: tlp.Monitor.fit(acts, SITE, probe=PROBE, seed=seed).probe.coef_,
    "Monitor.scan": lambda monitor, model, texts, pos: monitor.scan(model, texts, pos=pos),
    "Monitor.score": lambda monitor, model, texts, pos: monitor.score(model, texts, pos=pos),
    "ProbeSweep.predict": lambda sweep, model, texts, pos: sweep.predict(model, texts, pos=pos),
    "answers": run_answer_metrics,
}


def to_comparable(result):
    """Return the values in a result, as a structure that `torch.testing.assert_close` compares."""
    match result:
        case tlp.Activations():
            return [result.tensors, result.rows["position"].to_numpy(copy=True)]
        case tlp.SteeringVector():
            return [result.vector, result.shuffled]
        case tlp.Eraser():
            return result(torch.eye(WIDTH))
        case tlp.PositionMeans():
            return result.means
        case pd.DataFrame():
            # A sweep names its position as it was given: -1, or "per example".
            return (
                result.drop(columns="position", errors="ignore")
                .select_dtypes(["number", "bool"])
                .to_numpy(float, copy=True)
            )
        case dict() | tlp.Scrubber():
            return {str(name): to_comparable(value) for name, value in result.items()}
        case list():
            return list(map(to_comparable, result))
        case str():
            return list(result.encode())
        case torch.Tensor():
            return result.as_subclass(torch.Tensor)
        case np.ndarray():
            return result
    return to_comparable(result.table)


def get_kinds(function):
    names = inspect.signature(function).parameters
    return {name: KIND_BY_PARAMETER[name] for name in names if name in KIND_BY_PARAMETER}


def test_table_lists_every_public_function():
    public = {name: getattr(tlp, name) for name in tlp.__all__}
    functions = {name for name, value in public.items() if inspect.isfunction(value) and get_kinds(value)}
    # The `labels` of `group_by_text` are column names.
    assert functions - {"group_by_text", *METHODS} == set(FUNCTIONS)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", [*FUNCTIONS, *METHODS])
def test_equivalent_arguments_give_equal_results(model, forms, fitted, name, monkeypatch):
    # `amnesic` has no option for its MLP probes, and convergence does not matter for this comparison.
    monkeypatch.setitem(tlp.MLPProbe.__init__.__kwdefaults__, "max_iter", 3)
    function = METHODS.get(name) or getattr(tlp, name)
    available = {"model": model, "x": fitted.acts[SITE], "site": SITE, **vars(fitted)}
    parameters = inspect.signature(function).parameters
    fixed = {
        key: value
        for key, value in available.items()
        if key in parameters and parameters[key].default is inspect.Parameter.empty
    }
    fixed |= {key: available[key] if value is ... else value for key, value in FUNCTIONS.get(name, {}).items()}
    kinds = {key: kind for key, kind in get_kinds(function).items() if key not in fixed}
    if name == "scrub":
        kinds["data"] = "train"

    def call(index):
        # All arguments change form at once, so the number of calls is that of the longest list of forms.
        arguments = {key: forms[kind][index % len(forms[kind])] for key, kind in kinds.items()}
        has_table = any(
            isinstance(value, tlp.Examples | pd.DataFrame | datasets.Dataset) for value in arguments.values()
        )
        if has_table:
            arguments = {key: value for key, value in arguments.items() if key not in ("labels", "groups")}
        return to_comparable(function(**fixed, **arguments))

    expected = call(0)
    for index in range(1, max(len(forms[kind]) for kind in kinds.values())):
        torch.testing.assert_close(
            call(index), expected, atol=1e-4, rtol=1e-3, equal_nan=True, msg=f"Form {index}: {{}}".format
        )
