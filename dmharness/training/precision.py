"""The number format of the wide matrix products in training."""

from typing import TYPE_CHECKING, Literal

import torch

if TYPE_CHECKING:
    from dmharness.spec.cells import Table

Precision = Literal["auto", "float32", "bfloat16"]


def resolve(precision: Precision, device: torch.device) -> str:
    """`auto` is bfloat16 only on a CPU with instructions for it: emulated, it is slower."""
    if precision != "auto":
        return precision
    features = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return "bfloat16" if features.get("avx512_bf16") or features.get("amx_bf16") else "float32"


def of_table(table: "Table", device: torch.device) -> str:
    """A user's own encoder is always float32, which is what it was written for."""
    return "float32" if table.encoder else resolve(table.train.values.precision, device)
