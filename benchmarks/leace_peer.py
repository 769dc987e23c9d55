"""`concept-erasure`, which tests and benchmarks compare with."""

from unittest.mock import patch

import torch

# It applies `torch.jit.script`, which PyTorch has dropped, to two functions that LEACE does not call.
with patch.object(torch.jit, "script", lambda function: function, create=True):
    from concept_erasure import LeaceEraser

__all__ = ["LeaceEraser"]
