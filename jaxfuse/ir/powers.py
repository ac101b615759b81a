"""Rounding for sizes: up to a multiple, and to powers of two."""

import math


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(n: int, multiple: int) -> int:
    return ceil_div(n, multiple) * multiple


def power_above(n: float) -> int:
    """The least power of two that is at least `n`."""
    return 1 << (max(math.ceil(n), 1) - 1).bit_length()


def power_below(n: float) -> int:
    """The greatest power of two that is at most `n`, or 1."""
    return 1 << (max(int(n), 1).bit_length() - 1)
