"""Verifying that the shards computed by several processes, or in several runs, belong to the same computation."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from tl_probing.artifacts.digest import compute_digest
from tl_probing.artifacts.distributed import get_world_size, run_on_all_ranks, run_on_main_rank
from tl_probing.artifacts.store import Store, StorePath

# Version 1, of release 0.1.0, hashed Python closures and has no "version" key.
_SIGNATURE_VERSION = 2
_RESPONSE_TOLERANCE = 1e-4
_UNHASHED_CAUSES = "Hooks on the model, its configuration, a function of yours or the device must differ."
_PROCESS_REMEDY = "Seed whatever is random, or make the call inside `with tlp.alone():` to run it in each separately."


class LegacyCheck(NamedTuple):
    """How to verify a store with a version 1 signature.

    Attributes:
        names: The settings whose version 1 digests differ from the current ones.
        find_mismatches: Given the store and its digests, returns those of `names` that differ in this call.
    """

    names: Collection[str]
    find_mismatches: Callable[[Store, Mapping[str, str]], list[str]]


@dataclass(frozen=True)
class JobSignature:
    """The signature of a computation: everything that determines its output.

    Attributes:
        settings: The data that is compared by digest, under the names that errors use.
        run_self_test: Computes the output for some examples. It detects what no digest does, such as hooks.
        examples: The indices of the examples for the self-test.
        tolerance: How far two self-tests may differ, as a fraction of each tensor's norm.
        is_fully_hashed: Whether `settings` and the responses are complete, so that processes need no self-test.
        compute_responses: Computes, for the settings that hold functions, their outputs on fixed inputs.
            The values must be of order 1.
        legacy_check: How to verify a store of release 0.1.0.
    """

    settings: Mapping[str, Any]
    run_self_test: Callable[[Int[np.ndarray, " example"]], list[Tensor]]
    examples: Int[np.ndarray, " example"]
    tolerance: float
    is_fully_hashed: bool
    compute_responses: Callable[[], dict[str, Tensor]]
    legacy_check: LegacyCheck

    @contextmanager
    def verify_and_open_store(self, path: StorePath = None) -> Iterator[Store | None]:
        """Verify that every process, and the run that created the store at `path`, has this job. Yield the store."""
        if path is None and get_world_size() == 1:
            yield None
            return
        signature, is_fully_hashed = self._compute_shared_signature()
        if path is None:
            if not is_fully_hashed:
                self._run_shared_self_test(run_on_main_rank(lambda: self.examples))
            yield None
            return
        store = Store(Path(path).expanduser().absolute(), _compute_job_id(signature))
        with ExitStack() as exit_stack:
            saved = run_on_main_rank(lambda: store.acquire(exit_stack))
            if saved:
                store = Store(store.directory, _compute_job_id(saved))
                if mismatches := run_on_main_rank(lambda: self._compare_with_store(signature, saved, store)):
                    raise _make_store_error(store, f"was made with different {' and '.join(mismatches)}.")
            examples = saved["examples"] if saved else run_on_main_rank(lambda: self.examples)
            outputs = self._run_shared_self_test(examples)
            if saved and not _are_outputs_close(outputs, saved["trial"], self.tolerance):
                raise _make_store_error(store, f"holds other numbers than this call gives. {_UNHASHED_CAUSES}")
            run_on_main_rank(lambda: store.begin(signature | {"examples": examples, "trial": outputs}))
            yield store

    def _compute_shared_signature(self) -> tuple[dict[str, Any], bool]:
        """Return the main process's signature, and whether the job is fully hashed in every process."""

        def compute_signature() -> tuple[dict[str, Any], bool]:
            digests = {name: compute_digest(value) for name, value in self.settings.items()}
            signature = {"version": _SIGNATURE_VERSION, "digests": digests, "responses": self.compute_responses()}
            return signature, self.is_fully_hashed

        signatures, hashed_flags = zip(*run_on_all_ranks(compute_signature), strict=True)
        _require_equal_signatures(signatures)
        return signatures[0], all(hashed_flags)

    def _compare_with_store(self, signature: dict[str, Any], saved: dict[str, Any], store: Store) -> list[str]:
        version = saved.get("version", 1)
        if version > _SIGNATURE_VERSION:
            raise ValueError(
                f"The store {store.directory} has signature version {version}, and this release reads up to "
                f"{_SIGNATURE_VERSION}. Upgrade tl_probing."
            )
        if version == _SIGNATURE_VERSION:
            return _find_mismatches(signature, saved)
        mismatches = _find_mismatches(signature, saved, ignored=self.legacy_check.names)
        return mismatches or self.legacy_check.find_mismatches(store, saved["digests"])

    def _run_shared_self_test(self, examples: Int[np.ndarray, " example"]) -> list[Tensor]:
        return require_same_outputs(lambda: self.run_self_test(examples), self.tolerance)


def require_same_outputs(compute_outputs: Callable[[], list[Tensor]], tolerance: float) -> list[Tensor]:
    """Return the main process's outputs, or raise `ValueError` in every process if those of another differ."""
    first, *others = run_on_all_ranks(lambda: [output.detach().cpu().double() for output in compute_outputs()])
    if not all(_are_outputs_close(first, other, tolerance) for other in others):
        raise ValueError(
            f"The processes get different numbers for the same examples. {_UNHASHED_CAUSES} {_PROCESS_REMEDY}"
        )
    return first


def _are_outputs_close(actual: list[Tensor], expected: list[Tensor], tolerance: float) -> bool:
    if [output.shape for output in actual] != [output.shape for output in expected]:
        return False
    pairs = zip(*([output.nan_to_num(0, 0, 0) for output in outputs] for outputs in (actual, expected)), strict=True)
    return all((first - second).norm() <= tolerance * first.norm() for first, second in pairs)


def require_same_settings(get_settings: Callable[[], Mapping[str, Any]]) -> None:
    """Raise `ValueError` in every process unless the settings of all have equal digests."""
    _require_equal_signatures(
        run_on_all_ranks(lambda: {"digests": {name: compute_digest(value) for name, value in get_settings().items()}})
    )


def _require_equal_signatures(signatures: Sequence[Mapping[str, Any]]) -> None:
    for signature in signatures[1:]:
        if mismatches := " and ".join(_find_mismatches(signature, signatures[0])):
            raise ValueError(
                f"The processes were given different {mismatches}, so cannot share work. {_PROCESS_REMEDY}"
            )


def _compute_job_id(signature: Mapping[str, Any]) -> str:
    """Hash a signature. Its responses vary with rounding, so a resumed run must use the saved signature."""
    if "responses" not in signature:
        return compute_digest(signature["digests"])
    return compute_digest([signature["digests"], signature["responses"]])


def _find_mismatches(
    actual: Mapping[str, Any], expected: Mapping[str, Any], ignored: Collection[str] = ()
) -> list[str]:
    """Return the names of the settings whose digests or responses differ between two signatures."""
    if actual["digests"].keys() != expected["digests"].keys():
        return ["kinds of work"]

    def is_equal(name: str) -> bool:
        if actual["digests"][name] != expected["digests"][name]:
            return False
        first, second = (signature.get("responses", {}).get(name, torch.zeros(0)) for signature in (actual, expected))
        return first.shape == second.shape and torch.allclose(
            first, second, rtol=0, atol=_RESPONSE_TOLERANCE, equal_nan=True
        )

    return [name for name in actual["digests"] if name not in ignored and not is_equal(name)]


def _make_store_error(store: Store, reason: str) -> ValueError:
    return ValueError(f"The store {store.directory} {reason} It is unchanged; give this call a new directory.")
