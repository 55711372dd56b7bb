"""Users' names in pictures: never read as mathematics, and drawn in a font that has their letters."""

from functools import lru_cache
from typing import Any

from matplotlib import font_manager
from matplotlib.text import Text

FONT = "DejaVu Sans"  # comes with Matplotlib
PLACEHOLDER_FONT = "Last Resort"  # has a box for every letter


def write(artist: Text, text: str, longest: int = 200) -> None:
    """Make `artist` show `text` as it stands, shortened in the middle to `longest` letters."""
    text, style = lettering(text, longest)
    artist.set(text=text, **style)


def lettering(text: str, longest: int) -> tuple[str, dict[str, Any]]:
    """What to draw, and with which properties. A letter that no installed font has becomes its code."""
    text = " ".join(text.split())
    families = {letter: _family_with(letter) for letter in text}
    text = "".join(letter if families[letter] else ascii(letter)[1:-1] for letter in text)
    if len(text) > longest:
        text = f"{text[: longest * 2 // 3]}…{text[len(text) - (longest - 1) // 3 :]}"
    fonts = list(dict.fromkeys([FONT, *filter(None, families.values())]))
    return text, {"fontfamily": fonts, "parse_math": False, "usetex": False}


@lru_cache(maxsize=4096)
def _family_with(letter: str) -> str | None:
    if not letter.isprintable():
        return None
    return next((family for family in _families() if ord(letter) in _letters(family)), None)


def _families() -> list[str]:
    upright = {
        font.name
        for font in font_manager.fontManager.ttflist
        if font.style == "normal" and font.weight == 400 and not font.name.startswith(PLACEHOLDER_FONT)
    }
    return [FONT, *sorted(upright)]


@lru_cache(maxsize=1024)
def _letters(family: str) -> frozenset[int]:
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties(family=[family])))
    return frozenset(font.get_charmap() if font.scalable else ())
