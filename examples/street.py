"""The scan that the demo shows when it is given none."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike
from scan_tables import Array


def street_scene() -> Array:
    """A survey of a crossroads, in metres: the ground, houses, trees and cars, with a point about every 17 cm."""
    rng, spacing = np.random.default_rng(0), 0.17

    def patch(corner: ArrayLike, *sides: ArrayLike) -> Array:
        grid = np.meshgrid(*(np.linspace(0, 1, 2 + int(np.linalg.norm(side) / spacing)) for side in sides))
        return np.add(corner, np.reshape(grid, (2, -1)).T @ np.array(sides))

    def box(x: float, y: float, length: float, width: float, height: float, ridge: float = 0) -> Array:
        """Four walls, and a roof whose middle is `ridge` higher."""
        corner, (along, across, up) = np.array([x - length / 2, y - width / 2, 0]), np.diag([length, width, 1])
        walls = [(0, along), (0, across), (across, along), (along, across)]
        points = np.concatenate([patch(corner + start, side, (height + ridge) * up) for start, side in walls])
        roof = patch(corner, along, across)
        points_top, roof[:, 2] = (height + ridge * (1 - 2 * abs(each[:, 1] - y) / width) for each in (points, roof))
        return np.concatenate([points[points[:, 2] < points_top], roof])

    def tree(x: float, y: float, radius: float) -> Array:
        crown = rng.normal(size=(int(30 * (radius / spacing) ** 2), 3))
        crown *= radius / np.linalg.norm(crown, axis=1, keepdims=True)
        return np.concatenate([crown + np.array([x, y, 2 + radius]), box(x, y, 0.3, 0.3, 2.1)])

    parts = [patch((-30, -30, 0), (60, 0, 0), (0, 60, 0))]
    parts += [box(-22, 20, 10, 12, 13), box(-11.5, 19, 7, 9, 7, 3), box(14, 20, 11, 9, 6, 4), box(24.9, 21.1, 6, 8, 16)]
    parts += [box(-20, -20, 13, 8, 4, 3), box(22, -21, 8, 7, 3, 2.5)]
    for x, y in [(-25, 9), (-17, 9), (-9, 9), (10, 9), (18, 9), (26, 9), (-9, -11), (-9, -24), (11, -12), (12, -23)]:
        parts.append(tree(x, y, rng.uniform(1.5, 2.3)))
    for x, y in [(-24, 3), (-13, -3), (9, 3), (17, -3), (25, -3)]:
        parts += [
            box(x, y, 4.4, 1.8, 0.9),
            box(x, y, 2.2, 1.6, 1.5),
            box(y, x, 1.8, 4.4, 0.9),
            box(y, x, 1.6, 2.2, 1.5),
        ]
    return rng.normal(np.concatenate(parts), 0.01)
