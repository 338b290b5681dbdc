"""The run folder's pictures: the return curve, and open-loop predictions beside the truth."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont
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
    """Returns against the number of actions that the agent had taken."""
    lines = [Line("training episodes", GREY, training), Line("evaluation", BLUE, evaluation)]
    return _chart("return by actions taken", lines, (720, 400))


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

    def chart(sequence: int, entry: int) -> Image.Image:
        guesses = enumerate(predicted[:, sequence, entry], length - len(predicted))
        lines = [
            Line("truth", BLUE, list(enumerate(truth[:, sequence, entry]))),
            Line("model", ORANGE, list(guesses)),
        ]
        # One range for a column keeps a small error in a still sequence from looking large.
        return _chart(f"entry {entry}", lines, (280, 170), include=truth[..., entry])

    columns = range(min(entries, ENTRIES))
    return _grid([[chart(row, column) for column in columns] for row in range(sequences)])


def _grid(rows: Sequence[Sequence[Image.Image]]) -> Image.Image:
    width, height = (side + GAP for side in rows[0][0].size)
    sheet = Image.new("RGB", (width * len(rows[0]) + GAP, height * len(rows) + GAP), GREY)
    for y, row in enumerate(rows):
        for x, cell in enumerate(row):
            sheet.paste(cell, (x * width + GAP, y * height + GAP))
    return sheet


def _chart(
    title: str, lines: Sequence[Line], size: tuple[int, int], include: np.ndarray | None = None
) -> Image.Image:
    """A line chart whose axes are labelled at their ends."""
    image = Image.new("RGB", size, "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(12)
    left, top, right, bottom = 56, 26, size[0] - 12, size[1] - 22
    xs, ys = np.array([point for line in lines for point in line.points]).T
    ys = ys if include is None else np.append(ys, include)
    x_range, y_range = (xs.min(), xs.max()), (ys.min(), ys.max())

    draw.rectangle((left, top, right, bottom), outline=GREY)
    draw.text((left, 6), title, "black", font)
    for y, value in zip((bottom, top), y_range, strict=True):
        draw.text((left - 5, y), f"{value:.4g}", "black", font, anchor="rm")
    for x, value, anchor in zip((left, right), x_range, ("la", "ra"), strict=True):
        draw.text((x, bottom + 4), f"{value:,.0f}", "black", font, anchor=anchor)
    legend = float(right)
    for name, colour, points in lines:
        draw.text((legend, 6), name, colour, font, anchor="ra")
        legend -= draw.textlength(name, font) + 12
        pixels = [
            (
                float(np.interp(x, x_range, (left, right))),
                float(np.interp(y, y_range, (bottom, top))),
            )
            for x, y in points
        ]
        draw.line(pixels, colour, width=2)
        for across, down in pixels:
            draw.ellipse((across - 2, down - 2, across + 2, down + 2), colour)
    return image
