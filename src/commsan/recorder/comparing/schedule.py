"""Which passes are checked. It depends on their number alone, so every rank picks the same."""

LONGEST_INTERVAL = 64


def is_due(number: int) -> bool:
    """Pick 1 to 8, then four in each doubling (10, 12, 14, 16, 20, ...), and at last every 64th."""
    interval = min(1 << max(number.bit_length() - 3, 0), LONGEST_INTERVAL)
    return number % interval == 0
