"""The geometry of the charts, which page.html draws as SVG. A chart's size does not grow with the data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

# The plot area, inside a view box of 340 by 280.
LEFT, RIGHT, TOP, BOTTOM = 62, 328, 10, 236
_CELLS = 44
_SHADES = 6
_MOST_POINTS, _MOST_DOTS = 60, 15
# The standard deviation of the smoothing window, as a share of a line's length.
_SMOOTHING = 0.06


@dataclass(frozen=True)
class Axis:
    label: str
    low: float
    high: float
    start: int
    end: int

    @classmethod
    def around(cls, label: str, values: np.ndarray, start: int, end: int) -> "Axis":
        low, high = float(values.min()), float(values.max())
        margin = 0.04 * ((high - low) or abs(low) or 1)
        return cls(label, low - margin, high + margin, start, end)

    def place(self, values: np.ndarray) -> np.ndarray:
        return self.start + (values - self.low) / (self.high - self.low) * (self.end - self.start)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """Places and labels of a few round values."""
        least = (self.high - self.low) / 6
        power = 10.0 ** math.floor(math.log10(least))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
        values = step * np.arange(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        scale, suffix = (1e6, "M") if step >= 1e6 else (1e3, "k") if step >= 1e4 else (1, "")
        labels = [f"{value / scale:,.8g}{suffix if value else ''}".replace("-", "−") for value in values]
        return list(zip(self.place(values).round(1).tolist(), labels, strict=True))


@dataclass(frozen=True)
class Mark:
    style: str  # A class in page.css.
    path: str
    name: str = ""


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    marks: list[Mark] = field(default_factory=list)


def line_chart(
    title: str, x_label: str, y_label: str, lines: Mapping[str, np.ndarray], smooth: bool = False
) -> Chart | None:
    """Each line is [points, 2]. A long one is averaged over equal stretches. None if there is nothing to draw.

    With `smooth`, a noisy line is drawn faintly, under its trend.
    """
    finite = {name: points[np.isfinite(points).all(1)] for name, points in lines.items()}
    short = {name: _averaged(points) for name, points in finite.items() if len(points)}
    if not short:
        return None
    every = np.vstack(list(short.values()))
    x = Axis.around(x_label, np.append(every[:, 0], 0), LEFT, RIGHT)
    y = Axis.around(y_label, every[:, 1], BOTTOM, TOP)
    marks = []

    def spots(points: np.ndarray) -> list[str]:
        return [f"{a:.1f} {b:.1f}" for a, b in zip(x.place(points[:, 0]), y.place(points[:, 1]), strict=True)]

    for name, points in short.items():
        colour = f"c{list(lines).index(name) % 10}"
        if max(map(len, short.values())) <= _MOST_DOTS:
            marks.append(Mark(f"dots {colour}", "".join(f"M{spot}h0" for spot in spots(points))))
        elif smooth and len(points) > _MOST_DOTS:
            marks.insert(0, Mark(f"faint {colour}", "M" + "L".join(spots(points))))
            points = _smoothed(points)
        marks.append(Mark(f"line {colour}", "M" + "L".join(spots(points)), name))
    return Chart(title, x, y, marks)


def _smoothed(points: np.ndarray) -> np.ndarray:
    """A straight line is fitted around each point. A moving mean would lag, and flatten a loss's first fall."""
    across, up = points.T
    offsets = (across - across[:, None]) / (np.ptp(across) or 1)
    weights = np.exp(-((offsets / _SMOOTHING) ** 2) / 4)
    trend = [np.polyfit(near, up, 1, w=weight)[1] for near, weight in zip(offsets, weights, strict=True)]
    return np.column_stack([across, np.clip(trend, up.min(), up.max())])


def _averaged(points: np.ndarray) -> np.ndarray:
    # Stretches of unequal length would make part of the line look noisier. The odd points join the last one.
    stretch = math.ceil(len(points) / _MOST_POINTS)
    return np.array([part.mean(0) for part in np.split(points, range(stretch, len(points) - stretch + 1, stretch))])


def density_chart(title: str, truth: np.ndarray, predictions: np.ndarray) -> Chart | None:
    """Predicted against true as a grid, darker where there are more rows, with the mean prediction as a line."""
    known = ~np.isnan(truth + predictions)
    if not known.any():
        return None
    truth, predictions = truth[known], predictions[known]
    both = np.concatenate([truth, predictions])
    x, y = Axis.around("true", both, LEFT, RIGHT), Axis.around("predicted", both, BOTTOM, TOP)
    counts = np.histogram2d(truth, predictions, _CELLS, [(x.low, x.high)] * 2)[0]
    shades = np.ceil(_SHADES * np.log1p(counts) / np.log1p(max(counts.max(), 3)))
    width, height = (RIGHT - LEFT) / _CELLS, (BOTTOM - TOP) / _CELLS
    box = f"h{width:.1f}v-{height:.1f}h-{width:.1f}z"
    marks = [
        Mark(f"cells s{shade}", "".join(f"M{LEFT + a * width:.1f} {BOTTOM - b * height:.1f}{box}" for a, b in cells))
        for shade in range(1, _SHADES + 1)
        if len(cells := np.argwhere(shades == shade))
    ]
    bands = np.unique(((truth - x.low) / (x.high - x.low) * 12).astype(int), return_inverse=True)[1]
    across, up = (np.bincount(bands, values) / np.bincount(bands) for values in (truth, predictions))
    trend = "L".join(f"{a:.1f} {b:.1f}" for a, b in zip(x.place(across), y.place(up), strict=True))
    return Chart(title, x, y, [*marks, Mark("diagonal", f"M{LEFT} {BOTTOM}L{RIGHT} {TOP}"), Mark("trend", f"M{trend}")])
