"""The intervals and verdicts of the probing experiments, from end to end, on data with a known truth.

An interval's truth is the fitted probe's score on a large fresh sample, because intervals are conditional on the
training set.
"""

import numpy as np
import pandas as pd
from sklearn.metrics import balanced_accuracy_score, log_loss, r2_score, roc_auc_score

import tl_probing as tlp
from benchmarks.calibration.harness import FALSE_POSITIVES, POWER, make_groups, measure_coverage, measure_rate
from tests.support.planted import make_synthetic_activations, make_xor_data
from tl_probing.experiments.probing.ccs.result import PC_GAIN_COLUMNS

SITE = "blocks.0.hook_resid_post"
SITE_COUNT = 12
WIDTH = 4
# The distance between the class means, in standard deviations. The best accuracy is 84%.
CLEAR_STRENGTH = 2.0
TEST_GROUP_COUNTS = (4, 10, 40)
MEANS = tlp.MeanDifferenceProbe()
MLP = tlp.MLPProbe(16, C=1.0, n_seeds=1, learning_rate=0.03, patience=2)


def draw_rows(rng, labels, groups, strength):
    """Return rows whose first column holds the label. A fifth of the noise variance is shared within a group."""
    shared = rng.normal(size=(groups.max() + 1, WIDTH))[groups]
    x = 0.2**0.5 * shared + 0.8**0.5 * rng.normal(size=shared.shape)
    x[:, 0] += strength * labels
    return x


def draw_activations(rng, groups, strength, site_count=1, name="train", positive_rate=0.5, labels=None, **columns):
    """Return activations that hold the label at the first site only."""
    labels = (rng.random(len(groups)) < positive_rate).astype(int) if labels is None else labels
    matrices = [draw_rows(rng, labels, groups, strength * (site == 0)) for site in range(site_count)]
    return make_synthetic_activations(labels, *matrices, name=name, group=groups, **columns)


def draw_split(rng, strength, site_count=SITE_COUNT, test_group_count=20, positive_rate=0.5):
    train = draw_activations(rng, make_groups(30), strength, site_count)
    return train, draw_activations(rng, make_groups(test_group_count), strength, site_count, "test", positive_rate)


def run_probe_sweep(rng, strength, **design):
    return tlp.probe_sweep(*draw_split(rng, strength, **design), probe=MEANS)


def run_ridge_sweep(rng, strength, site_count=SITE_COUNT, test_group_count=20):
    train, test = (
        draw_activations(rng, groups, strength / 2, site_count, name, labels=rng.normal(size=len(groups)))
        for name, groups in (("train", make_groups(30)), ("test", make_groups(test_group_count)))
    )
    return tlp.ridge_sweep(train, test)


def run_ccs_sweep(rng, strength, site_count=SITE_COUNT):
    groups = make_groups(100, mean_size=4)
    yes = draw_activations(rng, groups, 2 * strength, site_count)
    no = draw_activations(rng, groups, -2 * strength, site_count, "negation", labels=yes.rows["label"].to_numpy())
    return tlp.ccs_sweep(yes, no, ccs=tlp.CCS(2, tol=1e-3))


def run_transfer_matrix(rng, strength):
    groups = make_groups(100)
    return tlp.transfer_matrix(draw_activations(rng, groups, strength, topic=groups % 2), SITE, "topic", probe=MEANS)


def run_capacity_sweep(rng, strength):
    train, test = draw_split(rng, strength, site_count=1)
    return tlp.capacity_sweep(train, SITE, test, widths=[0, 8], C=[0.01, 1], mlp=MLP)


def draw_labeled_rows(rng, strength):
    acts = draw_activations(rng, make_groups(100), strength)
    return acts[SITE], acts.rows["label"]


def run_memorizable_code(rng):
    """Labels and most of each row are constant within a group, so that a probe can memorize the groups."""
    groups = make_groups(30, mean_size=20)
    labels = groups % 2
    x = rng.normal(size=(30, 40))[groups] + 0.1 * rng.normal(size=(len(groups), 40))
    return tlp.mdl(x, labels, groups, code="variational")


def measure_verdict_rows(rng, run_count):
    experiments = {
        "probe_sweep": ("12 sites, 20 test groups", run_probe_sweep, run_count),
        "ridge_sweep": ("12 sites, 20 test groups", run_ridge_sweep, run_count),
        "ccs_sweep": ("12 sites, 20 test groups", run_ccs_sweep, run_count // 4),
        "transfer_matrix": ("2 sets, 10 test groups each", run_transfer_matrix, run_count // 2),
        "capacity_sweep": ("4 probes, 20 test groups", run_capacity_sweep, run_count // 4),
        "mutual_information": (
            "20 test groups",
            lambda rng, strength: tlp.mutual_information(*draw_labeled_rows(rng, strength), probe=MEANS),
            run_count,
        ),
        "mdl, online": ("100 groups", lambda *design: tlp.mdl(*draw_labeled_rows(*design), probe=MEANS), run_count),
    }
    for name, (scenario, run_experiment, count) in experiments.items():
        null = [run_experiment(rng, 0) for _ in range(count)]
        yield measure_rate(f"{name} verdict", scenario, FALSE_POSITIVES, [run.verdict.is_effect for run in null])
        if "is_above_chance" in null[0].table:
            claims = [run.table["is_above_chance"].any() for run in null]
            yield measure_rate(f"{name}, any is_above_chance", scenario, FALSE_POSITIVES, claims)
        if "is_reversed" in null[0].table:
            claims = [run.table["is_reversed"].any() for run in null]
            yield measure_rate(f"{name}, any is_reversed", scenario, FALSE_POSITIVES, claims)
        claims = [run_experiment(rng, CLEAR_STRENGTH).verdict.is_effect for _ in range(max(count // 4, 8))]
        yield measure_rate(f"{name} verdict", scenario, POWER, claims)
    runs = range(run_count // 4)
    claims = [run_memorizable_code(rng).verdict.is_effect for _ in runs]
    yield measure_rate("mdl, variational verdict", "30 memorizable groups", FALSE_POSITIVES, claims)
    for scenario, design in {"label shift": {"positive_rate": 0.7}, "4 test groups": {"test_group_count": 4}}.items():
        sweeps = [run_probe_sweep(rng, 0, **design) for _ in range(run_count // 2)]
        claims = [sweep.verdict.is_effect or sweep.table["is_above_chance"].any() for sweep in sweeps]
        yield measure_rate("probe_sweep, any claim", f"12 sites, {scenario}", FALSE_POSITIVES, claims)


def measure_diagnosis_rows(rng, run_count):
    def diagnose(*data):
        return tlp.diagnose(*data, mlp=MLP).table["verdict"]

    def draw_mostly_nonlinear():
        x, labels = make_xor_data(1500, WIDTH, rng)
        x[:, 2] += 0.45 * labels
        return make_synthetic_activations(labels, x)

    def draw_weakly_linear():
        labels, groups = rng.integers(2, size=1000), make_groups(100)
        return make_synthetic_activations(labels, *(draw_rows(rng, labels, groups, 0.6) for _ in range(SITE_COUNT)))

    runs = range(run_count)
    claims = [(diagnose(*draw_split(rng, 0, positive_rate=0.7)) != "not found").any() for _ in runs]
    yield measure_rate("diagnose, any site found", "12 sites, label shift", FALSE_POSITIVES, claims)
    claims = [diagnose(draw_weakly_linear()).isin(["nonlinear", "MLP failed to train"]).any() for _ in runs]
    yield measure_rate("diagnose, any nonlinear or failed", "12 weakly linear sites", FALSE_POSITIVES, claims)
    claims = [diagnose(*draw_split(rng, CLEAR_STRENGTH, site_count=1)).item() == "linear" for _ in runs]
    yield measure_rate("diagnose, linear", "84% linear, 20 test groups", POWER, claims)
    claims = [diagnose(draw_mostly_nonlinear()).item() == "nonlinear" for _ in runs]
    yield measure_rate("diagnose, nonlinear", "59% linear, 99% nonlinear", POWER, claims)


def measure_interval_errors(rng, test_group_count, population):
    """Return each score's bounds minus its truth, for one classifier and one regressor."""
    labels, x, values, value_rows = population
    sweep = run_probe_sweep(rng, CLEAR_STRENGTH, site_count=1, test_group_count=test_group_count)
    probabilities = sweep.probe.predict_proba(x)[:, 1]
    accuracy = np.mean((probabilities > 0.5) == labels)
    ridge = run_ridge_sweep(rng, CLEAR_STRENGTH, 1, test_group_count)
    truths = {
        "above_chance": accuracy - 0.5,
        "selectivity": accuracy - 0.5,
        "balanced_accuracy": balanced_accuracy_score(labels, probabilities > 0.5),
        "auroc": roc_auc_score(labels, probabilities),
        "information": 1 - log_loss(labels, probabilities) / np.log(2),
    }
    best = sweep.best
    return {
        "accuracy": best[["ci_low", "ci_high"]].to_numpy(float) - accuracy,
        **{name: best[[f"{name}_low", f"{name}_high"]].to_numpy(float) - truth for name, truth in truths.items()},
        "r2": ridge.best[["ci_low", "ci_high"]].to_numpy(float) - r2_score(values, ridge.probe.predict(value_rows)),
    }


def measure_coverage_rows(rng, run_count):
    groups = np.arange(10_000)
    labels, values = groups % 2, rng.normal(size=len(groups))
    x, value_rows = draw_rows(rng, labels, groups, CLEAR_STRENGTH), draw_rows(rng, values, groups, CLEAR_STRENGTH / 2)
    errors = [
        pd.DataFrame([measure_interval_errors(rng, count, (labels, x, values, value_rows)) for _ in range(run_count)])
        for count in TEST_GROUP_COUNTS
    ]
    for name in errors[0]:
        low, high = np.array([np.stack(table[name]) for table in errors]).transpose(2, 0, 1)
        yield measure_coverage(f"sweep {name}", "4, 10, 40 test groups", low, high, 0)


def measure_repeated_estimate(name, scenario, table, columns):
    """Measure the coverage of an estimate's mean over all runs, which includes the training set's variance."""
    estimate, low, high = table[columns].to_numpy(float).T
    return measure_coverage(name, scenario, low, high, estimate.mean())


def measure_ccs_and_code_rows(rng, run_count):
    table = pd.concat([run_ccs_sweep(rng, CLEAR_STRENGTH / 2, site_count=1).table for _ in range(run_count)])
    yield measure_repeated_estimate("ccs_sweep accuracy", "20 test groups", table, ["accuracy", "ci_low", "ci_high"])
    yield measure_repeated_estimate("ccs_sweep gain_over_pc", "20 test groups", table, list(PC_GAIN_COLUMNS))
    for code, options, count in (("online", {"probe": MEANS}, run_count), ("variational", {}, run_count // 6)):
        runs = [tlp.mdl(*draw_labeled_rows(rng, CLEAR_STRENGTH), code=code, **options) for _ in range(count)]
        table = pd.concat([run.table for run in runs])
        yield measure_repeated_estimate(
            f"{code} compression", "100 groups", table, ["compression", "ci_low", "ci_high"]
        )
    yield measure_rate("mdl, variational verdict", "100 groups", POWER, [run.verdict.is_effect for run in runs])


def measure_rows(run_count=120, seed=0):
    yield from measure_coverage_rows(np.random.default_rng(seed), 3 * run_count)
    yield from measure_ccs_and_code_rows(np.random.default_rng(seed), 2 * run_count)
    yield from measure_verdict_rows(np.random.default_rng(seed), run_count)
    yield from measure_diagnosis_rows(np.random.default_rng(seed), run_count // 3)
