import json
import sys

import pytest
import torch
from torch import nn

import tl_probing as tlp
from tl_probing.artifacts import directory_format

ROWS = torch.randn(5, 4, generator=torch.Generator().manual_seed(0))


class ModuleEdit(tlp.Edit, kind="test module edit"):
    def __init__(self, module):
        self.module = module

    def apply(self, x):
        return self.module(x)


class Adapter(nn.Module):
    construction_count = 0

    def __init__(self, gain):
        super().__init__()
        Adapter.construction_count += 1
        self.gain = gain
        self.first = nn.Linear(4, 4, bias=False)
        self.second = nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.second.bias.requires_grad_(False)
        self.attention = nn.MultiheadAttention(4, 2)
        self.register_buffer("offset", torch.randn(4), persistent=False)

    def forward(self, x):
        attended, _ = self.attention(x[None], x[None], x[None])
        return self.gain * self.second(self.first(attended[0])) + self.offset


def save_and_load(module, path):
    return tlp.load(ModuleEdit(module).save(path))


def test_torch_layers_round_trip(tmp_path):
    module = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.GELU("tanh"), nn.Dropout(), nn.Linear(8, 4))
    module(ROWS)
    loaded = save_and_load(module.eval(), tmp_path / "edit")
    assert repr(loaded.module) == repr(module)
    assert torch.equal(loaded(ROWS), module(ROWS))


def test_user_module_round_trips_without_its_constructor(tmp_path):
    module = Adapter(gain=0.5)
    construction_count = Adapter.construction_count
    loaded = save_and_load(module, tmp_path / "edit").module
    assert Adapter.construction_count == construction_count
    assert torch.equal(loaded(ROWS), module(ROWS))
    assert loaded.state_dict().keys() == module.state_dict().keys()
    assert loaded.second.weight is loaded.first.weight
    assert [p.requires_grad for p in loaded.parameters()] == [p.requires_grad for p in module.parameters()]


@pytest.mark.parametrize("class_name", ["tabnanny:Whitespace", "pathlib:Path", "torch.nn.Parameter"])
def test_load_accepts_only_module_classes_that_are_already_defined(tmp_path, class_name):
    path = ModuleEdit(nn.ReLU()).save(tmp_path / "edit")
    manifest = directory_format._read_manifest(path)
    manifest["content"]["fields"]["module"]["state"]["class"] = class_name
    manifest["checksum"] = directory_format._compute_manifest_checksum(manifest)
    (path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match="Unknown module class"):
        tlp.load(path)
    assert "tabnanny" not in sys.modules


def test_save_rejects_behavior_that_it_cannot_restore(tmp_path):
    hooked, with_function = nn.Linear(4, 4), nn.Linear(4, 4)
    hooked.register_forward_hook(lambda module, args, output: 2 * output)
    with_function.activation = torch.relu
    parametrized = nn.utils.parametrizations.orthogonal(nn.Linear(4, 4))
    for module, message in [(hooked, "hooks"), (with_function, "module/attributes/activation"), (parametrized, "")]:
        with pytest.raises(TypeError, match=f"Cannot save.*{message}"):
            ModuleEdit(module).save(tmp_path / "edit")
    assert not list(tmp_path.iterdir())
