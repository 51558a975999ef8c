"""A user's text in a picture: cut to its place, and in a font that has its characters."""

import textwrap
import unicodedata

from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, fontManager, get_font
from matplotlib.text import Text


def one_line(text: str) -> str:
    """Control characters and halves of emoji become escapes: they would break an SVG, or the font library."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") else c for c in " ".join(text.split()))


def shorten(text: str, width: int) -> str:
    """Cut out the middle, since names and paths tend to differ at one end."""
    text = one_line(text)
    return text if len(text) <= width else text[: width // 2] + "…" + text[len(text) - (width - 1) // 2 :]


def wrap(text: str, width: int, lines: int) -> str:
    """At most `lines` lines of `width` columns, ending in … if that is not all."""
    # A Chinese character takes two columns, so it gets a filler while textwrap counts.
    filled = "".join(c + "\0" * (unicodedata.east_asian_width(c) in "WF") for c in one_line(text))
    wrapped = textwrap.wrap(filled[: (width + 1) * (lines + 1)], width)
    return "\n".join(wrapped[:lines]).replace("\0", "") + "…" * (len(wrapped) > lines)


def choose_fonts(figure: Figure) -> str:
    """Back matplotlib's own font with installed ones where it lacks a character. Returns those that none has."""
    texts, families = figure.findobj(Text), ["DejaVu Sans"]
    needed = {ord(c) for text in texts for c in text.get_text() if c.isprintable()}
    missing = needed - get_font(findfont(families[0])).get_charmap().keys()
    for font in sorted(fontManager.ttflist, key=lambda font: ("Sans" not in font.name, font.name)):
        usable = font.style == "normal" and font.weight == 400 and "Last Resort" not in font.name  # that draws boxes
        if missing and usable and (found := missing & get_font(font.fname).get_charmap().keys()):
            families.append(font.name)
            missing -= found
    for text in texts:
        text.set_fontfamily([*families, "sans-serif"])
    return "".join(map(chr, sorted(missing)))
