from unittest.mock import Mock

import pytest
import torch

from tl_probing.numerics.transfer import RowWriter


@pytest.mark.parametrize("is_device_idle", [False, True])
def test_rows_from_a_gpu_are_written_in_order_with_bounded_pending_memory(is_device_idle, monkeypatch):
    event = Mock(query=lambda: is_device_idle)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: Mock(record_event=lambda: event))
    rows = torch.arange(1.0, 21).reshape(10, 1, 2)
    monkeypatch.setattr("tl_probing.numerics.transfer._MAX_PENDING_BYTES", 3 * rows[0].nbytes)
    matrix, writer = torch.zeros(9, 2), RowWriter()
    for step, row in enumerate(rows):
        writer.write(matrix, torch.tensor([min(step, 8)]), row)
    assert event.synchronize.call_count == (10 if is_device_idle else 7)
    writer.flush()
    assert torch.equal(matrix, rows[[*range(8), 9], 0])
