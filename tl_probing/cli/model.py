"""The options `--model`, `--device` and `--dtype`, which both commands have."""

import torch
import typer

import tl_probing as tlp
from tl_probing.lens.models.interface import Model


def validate_device(device: str | None) -> None:
    """Raise `ValueError` unless this machine can compute on `device`."""
    if device is None:
        return
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0].partition(". ")[0]
        raise ValueError(f"--device {device!r} is not available: {cause}") from None


def load_model(name: str, device: str | None, dtype: str | None) -> Model:
    """Load the model that the options specify."""
    typer.echo(f"Loading {name}", err=True)
    options = {} if dtype is None else {"dtype": dtype}
    return tlp.load_model(name, device, **options)
