"""How large own data may be. Each is checked before the memory that it guards is taken."""

from dmharness.errors import DataError

MAX_ROWS = 10_000_000
MAX_COLUMNS = 10_000
MAX_CELLS = 500_000_000
MAX_CATEGORIES = 100_000
MAX_CLASSES = 1_000
MAX_BYTES = 8_000_000_000
"""Of a file, and of what it unpacks to."""
MAX_WORKBOOK_BYTES = 1_000_000_000
MAX_WORKBOOK_CELLS = 20_000_000
MAX_IMAGE_PIXELS = 64_000_000


def check_limit(origin: str, count: int, limit: int, what: str, advice: str = "") -> None:
    if count > limit:
        raise DataError(f"{origin} has {count:,} {what}; the limit is {limit:,}. {advice}".strip())


def check_shape(origin: str, rows: int, columns: int) -> None:
    check_limit(origin, rows, MAX_ROWS, "rows")
    check_limit(origin, columns, MAX_COLUMNS, "columns")
    check_limit(origin, rows * columns, MAX_CELLS, "cells")
