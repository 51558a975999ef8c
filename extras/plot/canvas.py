"""What all pictures share: their look, a cloud of any number of points, and the way to the file."""

import io
import warnings
from contextlib import AbstractContextManager
from pathlib import Path

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from torch import Tensor

import score
from extras.convert import check_out
from extras.plot.text import choose_fonts
from score import InputError

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = BLUE, RED, GREEN, PINK, ORANGE, SKY = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"
GREY = "#555555"
MARK = "dadpo extras.plot"
# No dates, so that the same numbers give the same file.
METADATA: dict[str, dict] = {
    ".png": {"Software": MARK},
    ".pdf": {"Creator": MARK, "CreationDate": None},
    ".svg": {"Creator": MARK, "Date": None},
}


def style() -> AbstractContextManager:
    """It must cover saving too: matplotlib makes most tick labels only then."""
    ours = {
        "text.parse_math": False,  # "$5 or $6" is no formula
        "svg.fonttype": "none",  # text stays text, and the viewer finds fonts for it
        "svg.hashsalt": MARK,
        "pdf.fonttype": 42,
        "savefig.dpi": 120,
        "figure.constrained_layout.use": True,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlesize": 11,
        "axes.grid": True,
        "axes.axisbelow": True,
        "grid.color": "#e8e8e8",
        "legend.frameon": False,
    }
    return matplotlib.style.context(["default", ours])


def cloud(axes: Axes, x: Tensor, y: Tensor, max_dots: int = 3000) -> None:
    """A dot for each pair, or counts in hexagons where dots would hide one another."""
    if len(x) <= max_dots:
        axes.scatter(x.numpy(), y.numpy(), s=12, color=BLUE, alpha=0.4 if len(x) > 100 else 0.8, linewidths=0)
        return
    shades = LinearSegmentedColormap.from_list("pairs", ["#cfe3f3", BLUE, "#04203a"])  # a lone pair must still show
    cells = axes.hexbin(x.numpy(), y.numpy(), gridsize=45, bins="log", mincnt=1, cmap=shades, linewidths=0.2)
    bar = axes.figure.colorbar(cells, ax=axes, label="pairs", format="{x:,.0f}")
    bar.minorticks_off()


def check_picture(out: Path, inputs: list[Path]) -> None:
    """A picture of ours is quickly drawn again, so it may be replaced. Any other could be a photo of the data set."""
    check_out(out, inputs, overwrite=True)
    if out.suffix.lower() not in METADATA:
        raise InputError(f"--out {out} must end in one of {', '.join(METADATA)}")
    if out.exists() and MARK.encode() not in out.read_bytes():
        raise InputError(f"{out} exists and is no picture that this command drew; choose another --out")


def save(figure: Figure, out: Path) -> None:
    suffix, picture = out.suffix.lower(), io.BytesIO()
    if (missing := choose_fonts(figure)) and suffix != ".svg":
        print(f"no installed font has {len(missing)} character(s), such as {missing[:5]}, so they show as boxes")
        print("write an .svg, or install a font that has them")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")  # said once, above
        figure.savefig(picture, format=suffix[1:], metadata=METADATA[suffix])
    score.write_whole(out, [picture.getvalue()])
