"""Recording of forward passes, and fault injection. A hook would change the runner's execution path."""

from contextlib import ExitStack, contextmanager

import torch

from tl_probing.lens.models.interface import patch_attribute


@contextmanager
def record_passes(model, on_pass=lambda passes: None, layer=-1):
    """Yield a list of each pass's `(batch_size, length)` at one MLP. `on_pass` gets it before the MLP runs."""
    passes = []
    mlp = model.blocks[layer].mlp
    forward = mlp._call_impl

    def observe_call(x, *args, **kwargs):
        passes.append(tuple(x.shape[:2]))
        on_pass(passes)
        return forward(x, *args, **kwargs)

    with ExitStack() as exit_stack:
        patch_attribute(exit_stack, mlp, "_call_impl", observe_call)
        yield passes


def interrupt_after(model, pass_count):
    """Raise `KeyboardInterrupt` in every forward pass after the first `pass_count`."""

    def on_pass(passes):
        if len(passes) > pass_count:
            raise KeyboardInterrupt

    return record_passes(model, on_pass)


def simulate_out_of_memory(model, max_tokens, error=torch.OutOfMemoryError):
    """Raise `error` in every forward pass of more than `max_tokens` tokens."""

    def on_pass(passes):
        batch_size, length = passes[-1]
        if batch_size * length > max_tokens:
            raise error

    return record_passes(model, on_pass)


def count_tokens(passes):
    return sum(batch_size * length for batch_size, length in passes)


def read_directory_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}
