"""Integer arithmetic for launch geometry."""

ALIGNMENT = 16
"""Triton specialises an integer or an address only on divisibility by this value."""


def ceil_div(size: int, block_size: int) -> int:
    """Return the number of blocks of `block_size` that cover `size`."""
    return -(-size // block_size)


def round_up(size: int, block_size: int) -> int:
    """Return the smallest multiple of `block_size` that is at least `size`."""
    return ceil_div(size, block_size) * block_size
