"""Parse and format amounts of memory, such as "20GiB"."""

import math
import numbers
import re

_TEXT = re.compile(r"\s*(\d+\.?\d*(?:e\+?\d{1,2})?|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE | re.ASCII)


def read_bytes(amount: object) -> int | None:
    """Parse a number, or text such as "20GiB" or "1.5 GB". Return None unless it amounts to at least one byte."""
    if isinstance(amount, str) and (match := _TEXT.fullmatch(amount)):
        number, prefix, binary = match.groups("")
        amount = float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix.lower() or " ")
    if isinstance(amount, numbers.Real) and not isinstance(amount, bool) and 1 <= float(amount) < math.inf:
        return int(float(amount))
    return None


def show_bytes(amount: float) -> str:
    """Format a number of bytes in the largest binary unit that fits, as in "1.5 GiB"."""
    power = min(4, max(0, (int(abs(amount)).bit_length() - 1) // 10))
    return f"{amount / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{amount:.0f} B"
