import os
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support import tiny_models

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--simulate-gpu", action="store_true", help="run tests/test_gpu.py on a simulated device")


def pytest_configure(config):
    if config.getoption("--simulate-gpu"):
        from tests.support.simulated_device import register_simulated_device

        register_simulated_device()


def pytest_collection_modifyitems(items):
    for item in items:
        if {"build_model", "gpt2", "make_tokenizer"} & set(item.fixturenames):
            item.add_marker("model")
        if "gpt2" in item.fixturenames:
            item.add_marker("pretrained")


@pytest.fixture(scope="session")
def data_directory():
    directory = os.environ.get("TL_PROBING_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("needs public data: set TL_PROBING_DATA (see CONTRIBUTING.md)")
    return Path(directory)


@pytest.fixture(scope="session")
def ewt_directory(data_directory):
    return data_directory / "ud-english-ewt"


@pytest.fixture(scope="session")
def make_tokenizer(tmp_path_factory):
    """A factory that returns a new tiny tokenizer on each call."""
    return tiny_models.train_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="session", params=tiny_models.MODEL_KINDS)
def model_kind(request):
    return request.param


@pytest.fixture(scope="session")
def build_model(model_kind, make_tokenizer):
    """A factory for tiny models that a test may modify."""
    return lambda family="gpt2", **options: tiny_models.build_tiny_model(
        model_kind, family, make_tokenizer(), **options
    )


@pytest.fixture(scope="session")
def get_shared_model(build_model):
    """A cached factory for tiny models. Tests share them, so must not modify them."""
    return cache(build_model)


@pytest.fixture(scope="session")
def model(get_shared_model):
    return get_shared_model("gpt2")


@pytest.fixture(scope="session", params=tiny_models.FAMILIES)
def family_model(request, get_shared_model):
    return get_shared_model(request.param)


@pytest.fixture(scope="session")
def gpt2(model_kind):
    if model_kind == "hooked":
        from transformer_lens import HookedTransformer

        return HookedTransformer.from_pretrained_no_processing("gpt2", device="cpu")
    from transformer_lens.model_bridge import TransformerBridge

    return TransformerBridge.boot_transformers("gpt2", device="cpu")
