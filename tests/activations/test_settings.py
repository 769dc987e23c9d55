from dataclasses import asdict

import pytest

import tl_probing as tlp
from tests.support.tiny_models import TEXTS
from tl_probing.activations.settings import ExtractionSettings, get_recorded_position


def test_settings_match_the_saved_dictionary(model):
    provenance = tlp.extract(model, TEXTS, "hook_embed", pos=slice(1, 3), pool="mean").provenance
    settings = ExtractionSettings.from_provenance(provenance)
    assert asdict(settings) == provenance["extraction"]
    assert (settings.unit, settings.pool, settings.deserialize_rule()) == ("text", "mean", slice(1, 3))


def test_missing_keys_get_defaults_and_unknown_keys_are_ignored():
    provenance = {"extraction": {"unit": "text", "bos": True, "note": "added by the user"}}
    settings = ExtractionSettings.from_provenance(provenance)
    assert (settings.bos, settings.truncate, settings.is_default_pos) == (True, False, False)
    with pytest.raises(ValueError, match="Pass pos"):
        get_recorded_position(provenance, None)
