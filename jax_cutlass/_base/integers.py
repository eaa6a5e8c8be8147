"""Rounding of sizes."""


def divide_up(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, unit: int) -> int:
    return divide_up(value, unit) * unit
