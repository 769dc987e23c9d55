"""Stand-ins for an accelerator, for tests that run without one."""

from contextlib import contextmanager

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_READING_METHODS = ("cpu", "item", "tolist", "numpy", "nonzero", "__bool__", "__int__", "__float__")


@contextmanager
def record_host_reads():
    """Make tensors report that they are not on the CPU, and yield the names of the calls that would wait for a GPU."""
    reads = []

    def wrap(name, function):
        return lambda *args, **kwargs: reads.append(name) or function(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Tensor, "is_cpu", False, raising=False)
        patch.setattr(torch, "equal", wrap("equal", torch.equal))
        for name in _READING_METHODS:
            patch.setattr(Tensor, name, wrap(name, getattr(Tensor, name)), raising=False)
        yield reads


class LargestTensorRecorder(TorchDispatchMode):
    """Records the entry count of the largest storage that any operation returns."""

    entry_count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor):
                self.entry_count = max(self.entry_count, tensor.untyped_storage().nbytes() // tensor.element_size())
        return result
