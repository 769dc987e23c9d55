from functools import cache

import pytest

from tests.support import chat_templates, tiny_models


@pytest.fixture(scope="session")
def make_styled_model(model_kind, tmp_path_factory):
    """Return a function that builds and caches a tiny model with a given tokenizer style."""

    @cache
    def make_model(style, family="gpt2"):
        tokenizer = chat_templates.train_chat_tokenizer(style, tmp_path_factory.mktemp("tokenizer"))
        return tiny_models.build_tiny_model(model_kind, family, tokenizer)

    return make_model


@pytest.fixture
def make_chat_model(make_styled_model, monkeypatch):
    """Return a function that gives a model with a given chat template."""

    def make_model(template="chatml", style="byte-level", family="gpt2"):
        model = make_styled_model(style, family)
        monkeypatch.setattr(model.tokenizer, "chat_template", chat_templates.TEMPLATES.get(template, template))
        return model

    return make_model
