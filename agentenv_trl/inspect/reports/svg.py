"""Draws lines and bars as SVG. A live report redraws them often, which Matplotlib's figures are too slow for."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

_WIDTH, _HEIGHT = 360, 200
_TOP, _RIGHT, _BOTTOM = 10, 346, 164
_CHARACTER_WIDTH = 6.6
_FEW_POINTS = 20

Points = Mapping[float, float]


class Axis(NamedTuple):
    low: float
    high: float
    ticks: dict[float, str]


def axis(values: Sequence[float], whole: bool = False, label: Callable[[float], str] = "{:z.10g}".format) -> Axis:
    """An axis that holds the values with a little room to spare. With `whole`, its ticks are integers."""
    from matplotlib.ticker import MaxNLocator  # It is slow to load, and `--help` loads this module.

    low, high = min(values, default=0), max(values, default=1)
    is_one_value = high - low <= 1e-9 * max(1e-3, abs(low))
    margin = max(0.5, abs(low) / 100) if is_one_value else 0.05 * (high - low)
    low, high = low - margin, high + margin
    ticks = MaxNLocator(5, steps=[1, 2, 5, 10], integer=whole, min_n_ticks=1).tick_values(low, high)
    return Axis(low, high, {tick: label(round(tick, 14)) for tick in map(float, ticks) if low <= tick <= high})


class Plot:
    def __init__(self, x: Axis, y: Axis, label: str) -> None:
        self._x_axis, self._y_axis = x, y
        self._left = 10 + _CHARACTER_WIDTH * max(map(len, y.ticks.values()), default=1)
        self._parts = [_text((self._left + _RIGHT) / 2, _HEIGHT - 4, "middle", label)]
        self._parts += [_text(self._x(tick), _BOTTOM + 15, "middle", text) for tick, text in x.ticks.items()]
        for tick, text in y.ticks.items():
            self._parts.append(f'<path class="grid" d="M{self._left:.1f} {self._y(tick):.1f}H{_RIGHT}"/>')
            self._parts.append(_text(self._left - 6, self._y(tick) + 4, "end", text))

    def line(self, points: Points, colour: str) -> None:
        places = self._places(points)
        self._parts.append(f'<polyline stroke="{colour}" points="{" ".join(places)}"/>')
        if len(places) < _FEW_POINTS:
            self._parts += [f'<path class="point" stroke="{colour}" d="M{place}h0"/>' for place in places]

    def diamonds(self, points: Points, colour: str) -> None:
        shape = "m0-5 5 5-5 5-5-5z"
        self._parts += [f'<path class="diamond" fill="{colour}" d="M{at}{shape}"/>' for at in self._places(points)]

    def bar(self, start: float, end: float, height: float, colour: str) -> None:
        corners = f"M{self._x(start):.1f} {self._y(0):.1f}V{self._y(height):.1f}H{self._x(end):.1f}V{self._y(0):.1f}z"
        self._parts.append(f'<path fill="{colour}" d="{corners}"/>')

    def svg(self) -> str:
        return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}">{"".join(self._parts)}</svg>'

    def _places(self, points: Points) -> list[str]:
        return [f"{self._x(x):.1f},{self._y(y):.1f}" for x, y in points.items()]

    def _x(self, value: float) -> float:
        return self._left + (_RIGHT - self._left) * _share(value, self._x_axis)

    def _y(self, value: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * _share(value, self._y_axis)


def _share(value: float, along: Axis) -> float:
    return (value - along.low) / (along.high - along.low)


def _text(x: float, y: float, anchor: str, text: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'
