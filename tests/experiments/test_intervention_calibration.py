"""Small seeded versions of the simulations in benchmarks/calibration/interventions.py."""

import numpy as np
import pytest

from benchmarks.calibration import interventions as calibration


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_intervals_cover_the_true_value():
    for row in calibration.measure_interval_rows(300):
        assert min(row.rates) > 0.91, row


def test_patching_claims_a_planted_site_and_rarely_any_other(rng):
    claims = np.array([calibration.simulate_patching(rng, 10, fraction=0.8) for _ in range(100)])
    assert claims[:, 0].mean() >= 0.8
    assert claims[:, 1:].any(axis=1).mean() <= 0.1


@pytest.mark.parametrize(
    "simulate",
    [
        lambda rng, has_effect: calibration.simulate_steering(rng, 12, concept=8 * has_effect),
        calibration.simulate_mirrored_ablation,
    ],
    ids=["steering", "mirrored ablation"],
)
def test_edit_sweeps_claim_a_planted_site_and_rarely_any_other(rng, simulate):
    assert all(simulate(rng, True)[0] for _ in range(2))
    assert sum(simulate(rng, False).any() for _ in range(6)) <= 1


@pytest.mark.parametrize("simulate", [calibration.simulate_direction_variants, calibration.simulate_head_variants])
def test_variant_sweep_and_selection_claim_a_planted_variant_and_rarely_any_other(rng, simulate):
    assert all(calibration.list_variant_claims(simulate(rng, True)))
    assert np.sum([calibration.list_variant_claims(simulate(rng, False)) for _ in range(4)], axis=0).max() <= 1


@pytest.mark.parametrize("scenario", ["unread", "misleading", "used"])
def test_amnesic_claims_reliance_only_if_the_model_needs_the_label(rng, scenario):
    effects, table = calibration.simulate_amnesic(rng, scenario, site_count=1, text_count=400)
    # The three controls alone would claim reliance in every scenario.
    assert effects.set_index("condition").loc[["random", "noise", "shuffled"], "exceeded"].all()
    assert table["exceeds_controls"].item() == (scenario == "used")


def test_erasure_check_separates_an_erased_label_from_a_remaining_one(rng):
    erased, remaining = (
        np.mean([calibration.simulate_erasure_check(rng, 20, accuracy) for _ in range(20)], axis=0)
        for accuracy in (0.5, 0.9)
    )
    assert min(erased[0], remaining[1]) >= 0.8
    assert max(erased[1], remaining[0]) <= 0.1
