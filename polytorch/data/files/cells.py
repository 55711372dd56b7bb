"""What a cell of text looks like: a number, an amount, a date or a missing value."""

import re

from polytorch.data.settings import ReadSettings

MARKERS = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "?", ".", r"\n")
SPACES = " \u00a0\u202f"
THOUSANDS = {".": f"[,'’{SPACES}]", ",": f"[.'’{SPACES}]"}  # by decimal mark
GROUPED = {
    mark: rf"[-+]?[1-9]\d{{0,2}}({between}\d{{3}})+([{mark}]\d*)?" for mark, between in THOUSANDS.items()
}
NUMBERS = {
    mark: re.compile(
        rf"[-+]?((\d+[{mark}]?\d*|[{mark}]\d+)([ed][-+]?\d+)?|inf(inity)?)|true|false|{grouped}", re.I
    )
    for mark, grouped in GROUPED.items()
}
# An amount such as $12, (3.5), 4- or 7 kg is not read, but neither is its column passed over as text.
AMOUNT = re.compile(
    r"(CHF\s|EUR\s|USD\s|kr\.?\s|R\$|US\$)?[-+(<>$€£¥₹₩₺\s]{0,3}"
    r"\d(([\d.,\u00a0\u202f]|['’](?=\d{3}))*\d)?\s?[^\d\s.]{0,5}"
)
MOMENT = re.compile(
    r"\d{1,4}([-/.:])\d{1,2}(\1\d{1,4}([ T:.].*)?| ?[AP]M)?|.{0,3}[A-Za-z]{3,9}[-. ]+\d[-\d,:. ]+"
)


def markers(reading: ReadSettings) -> list[str]:
    return [*MARKERS, *(marker.strip().lower() for marker in reading.missing_values)]


def is_number(cell: str) -> bool:
    cell = cell.replace("−", "-")
    return any(pattern.fullmatch(cell) for pattern in NUMBERS.values())


def as_number(cell: str, decimal: str) -> float | None:
    """The number that `cell` spells with this decimal mark, if it does."""
    cell = cell.strip().replace("−", "-").lower()
    if not NUMBERS[decimal].fullmatch(cell) or cell in ("true", "false"):
        return None
    return float(re.sub(THOUSANDS[decimal], "", cell).replace(",", ".").replace("d", "e"))


def is_amount(cell: str) -> bool:
    return AMOUNT.fullmatch(cell) is not None


def is_value(cell: str) -> bool:
    return is_number(cell) or MOMENT.fullmatch(cell) is not None
