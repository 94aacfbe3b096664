"""The conditions under which a stack is trained, the same wherever that happens."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

import torch
from threadpoolctl import threadpool_limits

from dmharness.contracts.data import Data
from dmharness.execution.work import Outcome, Stack, failed, run_stack

Value = TypeVar("Value")


@contextmanager
def working_on(device: torch.device) -> Iterator[None]:
    """On one thread: more would round differently, so results would depend on `--jobs`.

    And with torch's own defaults, whatever a notebook or another cell's plugin has set.
    """
    # Adam's moments for a dead unit decay into denormal numbers, which CPUs handle very slowly.
    torch.set_flush_denormal(True)
    try:
        with (
            _held(torch.get_num_threads, torch.set_num_threads, 1),
            _held(torch.get_default_dtype, torch.set_default_dtype, torch.float32),
            _held(_matmul_precision, torch.set_float32_matmul_precision, "highest"),
            torch.enable_grad(),
            threadpool_limits(1),
            torch.cuda.device(device if device.type == "cuda" else -1),
        ):
            yield
    finally:
        torch.set_flush_denormal(False)


@contextmanager
def _held(
    read: Callable[[], Value], write: Callable[[Value], None], value: Value
) -> Iterator[None]:
    # Only where it differs: writing the matmul precision also overwrites that of each backend.
    if (before := read()) != value:
        write(value)
    try:
        yield
    finally:
        if read() != before:
            write(before)


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # it was lowered for one backend, through `fp32_precision`
        return "high"


def perform(stack: Stack, data: Data, device: str) -> list[Outcome]:
    with working_on(torch.device(device)):
        outcomes = run_stack(stack, data, torch.device(device))
    try:
        return [_as_stored(outcome) for outcome in outcomes]
    except (TypeError, ValueError, RuntimeError) as error:
        return failed(stack, TypeError(f"a metric must be one number or a text ({error})"))


def _as_stored(outcome: Outcome) -> Outcome:
    """A float32, say, would otherwise be written with other digits than after a resume."""
    text = json.dumps([outcome.columns, outcome.references], default=float)
    columns, references = json.loads(text)
    return replace(outcome, columns=columns, references=references)
