"""The switch that disables every optimization of forward passes, and the record of which were used."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# Why an optimization is not used. Results record these strings in their provenance.
DISABLED_REASON = "optimizations are disabled"
OPAQUE_HOOKS_REASON = "the model has hooks attached"
NO_ATTENTION_REASON = "the model's layers are not plain causal attention"
PACKING_FAILED_REASON = "the model's blocks give other numbers on packed tokens"

_is_enabled = ContextVar("optimizations_enabled", default=True)


@contextmanager
def disable_optimizations() -> Iterator[None]:
    """Run extraction, sweeps and monitor scans as ordinary forward passes, for the duration of a `with` block.

    Every prompt and every variant then takes a full pass, with the model's own kernels and logits. Use it to check a
    result: values agree with the optimized ones up to floating-point error. It applies to the current thread.

    Yields:
        None.
    """
    token = _is_enabled.set(False)
    try:
        yield
    finally:
        _is_enabled.reset(token)


def are_optimizations_enabled() -> bool:
    return _is_enabled.get()


def describe_use(obstacle: str | None) -> str:
    """Return an optimization's entry in `provenance["optimizations"]`."""
    return f"not used: {obstacle}" if obstacle else "used"
