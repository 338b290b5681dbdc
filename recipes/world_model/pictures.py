"""The run folder's pictures: the return curve, and open-loop predictions beside the truth."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from .open_loop import OpenLoop

GREY, BLUE, ORANGE = "#999999", "#1f6fb4", "#e07000"
SEQUENCES, ENTRIES = 4, 6
FRAME_SIDE, GAP = 96, 4


class Line(NamedTuple):
    """One named series of (x, y) points."""

    name: str
    colour: str
    points: Sequence[Sequence[float]]


def return_curve(
    training: Sequence[Sequence[float]], evaluation: Sequence[Sequence[float]]
) -> Image.Image:
    """Returns against the number of frames that the agent had played."""
    lines = [Line("training episodes", GREY, training), Line("evaluation", BLUE, evaluation)]
    return _charts([[("return by environment frames", lines)]], (720, 400))


def open_loop_pictures(result: OpenLoop) -> list[Image.Image | list[Image.Image]]:
    """Charts for vectors. For images, a strip and an animation, the truth above the model."""
    count = result.truth.shape[1]
    shown = np.linspace(0, count - 1, min(count, SEQUENCES), dtype=int).tolist()
    truth, predicted = (_array(part[:, shown]) for part in (result.truth, result.predicted))
    if result.key == "vector":
        return [_vector_charts(truth, predicted)]
    # The model's row is black while it is still being shown the truth.
    context = np.zeros_like(truth[: len(truth) - len(predicted)])
    rows = [
        [[_frame(image) for image in sequence] for sequence in part.swapaxes(0, 1)]
        for part in (truth, np.concatenate([context, predicted]))
    ]
    strip = _grid([row for pair in zip(*rows, strict=True) for row in pair])
    animation = [
        _grid([[sequence[time] for sequence in part] for part in rows])
        for time in range(len(truth))
    ]
    return [strip, animation]


def _array(values: Tensor) -> np.ndarray:
    """By way of a list, since NumPy has no bfloat16."""
    return np.array(values.tolist())


def _frame(image: np.ndarray) -> Image.Image:
    pixels = image[..., :3] if image.shape[-1] >= 3 else image[..., 0]
    frame = Image.fromarray(pixels.round().astype(np.uint8))
    return frame.resize((FRAME_SIDE, FRAME_SIDE), Image.Resampling.NEAREST)


def _vector_charts(truth: np.ndarray, predicted: np.ndarray) -> Image.Image:
    """A row for each sequence and a column for each of the first entries."""
    length, sequences, entries = truth.shape

    def chart(sequence: int, entry: int) -> tuple[str, list[Line]]:
        guesses = enumerate(predicted[:, sequence, entry], length - len(predicted))
        lines = [
            Line("truth", BLUE, list(enumerate(truth[:, sequence, entry]))),
            Line("model", ORANGE, list(guesses)),
        ]
        return f"entry {entry}", lines

    columns = range(min(entries, ENTRIES))
    rows = [[chart(row, column) for column in columns] for row in range(sequences)]
    return _charts(rows, (280, 170))


def _grid(rows: Sequence[Sequence[Image.Image]]) -> Image.Image:
    width, height = (side + GAP for side in rows[0][0].size)
    sheet = Image.new("RGB", (width * len(rows[0]) + GAP, height * len(rows) + GAP), GREY)
    for y, row in enumerate(rows):
        for x, cell in enumerate(row):
            sheet.paste(cell, (x * width + GAP, y * height + GAP))
    return sheet


def _charts(
    rows: Sequence[Sequence[tuple[str, Sequence[Line]]]], size: tuple[int, int]
) -> Image.Image:
    """A sheet of titled line charts, each ``size`` pixels large."""
    width, height = size[0] * len(rows[0]), size[1] * len(rows)
    with matplotlib.style.context(["default", {"font.size": 8}]):
        figure = Figure((width / 100, height / 100), dpi=100)
        # One range for a column keeps a small error in a still sequence from looking large.
        grid = figure.subplots(len(rows), len(rows[0]), sharey="col", squeeze=False)
        margins = {"left": 56 / width, "bottom": 28 / height, "wspace": 0.3, "hspace": 0.45}
        figure.subplots_adjust(right=1 - 16 / width, top=1 - 28 / height, **margins)
        for axes, (title, lines) in zip(grid.flat, itertools.chain(*rows), strict=True):
            axes.set_title(title, loc="left", y=1)
            axes.locator_params(nbins=4)
            for name, colour, points in lines:
                axes.plot(*np.reshape(points, (-1, 2)).T, ".-", color=colour, label=name)
        grid[0, 0].legend()
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
