import pytest
import torch

import tl_probing as tlp
from tl_probing.artifacts.distributed import get_world_size, is_main_process


@pytest.mark.parametrize(("local_rank", "expected"), [("-1", "cuda"), ("", "cuda"), ("1", "cuda:1"), ("6", "cuda:2")])
def test_process_device_follows_local_rank(monkeypatch, local_rank, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("LOCAL_RANK", local_rank)
    assert tlp.process_device() == expected


@pytest.mark.parametrize("world_size", ["-1", "1", "4"])
def test_negative_rank_means_a_single_process(monkeypatch, world_size):
    monkeypatch.setenv("RANK", "-1")
    monkeypatch.setenv("WORLD_SIZE", world_size)
    assert is_main_process()
    assert get_world_size() == 1
