"""A manager's coordinate maps: how each kind is made, and which key it gets."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._core.maps import CoordinateMap
from .._runtime.watchers import outside_tools
from .errors import AssertedValueError
from .keys import CoordinateMapKey


class MapStore(dict[CoordinateMapKey, CoordinateMap]):
    """The maps by their keys, oldest first. None is ever replaced or removed.

    A key is taken by ``setdefault``, which looks and stores in one step, so that two threads cannot both take it.
    """

    __slots__ = ("_ids", "_origins")

    def __init__(self) -> None:
        self._ids: set[str] = set()
        self._origins: dict[tuple[torch.device, tuple[int, ...]], CoordinateMapKey] = {}  # by their batch indices

    def __missing__(self, key: CoordinateMapKey) -> NoReturn:
        beside = [each._id for each in list(self) if each._stride == key._stride]
        raise AssertedValueError(
            f"this coordinate manager has no map with the key {key}"
            + (f". At that tensor stride it has the ids {beside}" if beside else "")
        )

    def fresh_id(self) -> str:
        """One that no map has at any stride, and that is not given out again."""
        names = (f"map{number}" for number in itertools.count(len(self._ids)))
        self._ids.add(string_id := next(name for name in names if name not in self._ids))
        return string_id

    def add(self, new: CoordinateMap, string_id: str | None) -> CoordinateMapKey:
        """Keeps a map under `string_id` or, if that is None or taken at its stride, under a fresh id."""
        key = None if string_id is None else CoordinateMapKey._of(new.stride, string_id)
        while key is None or self.setdefault(key, new) is not new:
            key = CoordinateMapKey._of(new.stride, self.fresh_id())
        self._ids.add(key._id)
        return key

    @outside_tools
    def insert(
        self,
        coordinates: Tensor,
        stride: tuple[int, ...],
        string_id: str | None = "",
        parents: Iterable[CoordinateMap] = (),
    ) -> tuple[CoordinateMapKey, Tensor | None, Tensor | None]:
        """Makes a map of int32 rows, which inherits the batch indices of its `parents`, if it has any. Returns
        `(key, unique_index, inverse_mapping)`, the last two being None if no row repeats."""
        new, unique_index, inverse = CoordinateMap.inserted(coordinates, stride, parents)
        return self.add(new, string_id), unique_index, inverse

    def rounded(self, parent: CoordinateMap, key: CoordinateMapKey) -> CoordinateMap:
        """The map with this key, which is made from the rows of `parent` if need be. Call it `outside_tools`."""
        if (found := self.get(key)) is None:
            found = self.setdefault(key, parent.strided(key._stride))
            self._ids.add(key._id)
        return found

    @outside_tools
    def subset(self, key: CoordinateMapKey, rows: Tensor) -> CoordinateMapKey:
        """Makes a map of some of another's rows, none of them twice."""
        parent = self[key]
        return self.add(CoordinateMap(parent.coordinates.index_select(0, rows), parent.stride, (parent,)), None)

    @outside_tools
    def union(self, keys: Sequence[CoordinateMapKey]) -> tuple[CoordinateMapKey, Tensor]:
        """Makes the union of some maps, and returns its key and where their rows, map after map, are in it."""
        parts = [self[key] for key in keys]
        stride = tuple(map(min, zip(*(part.stride for part in parts), strict=True)))
        joined = torch.cat([part.coordinates for part in parts])
        new, _, inverse = CoordinateMap.inserted(joined, stride, parts)
        return self.add(new, None), torch.arange(len(joined), device=joined.device) if inverse is None else inverse

    @outside_tools
    def origin(self, batch_columns: Sequence[Tensor], dimension: int) -> CoordinateMapKey:
        """The map with tensor stride 0 and a row `(b, 0, ...)` for each batch index present, ascending."""
        batch = (batch_columns[0] if len(batch_columns) == 1 else torch.cat(list(batch_columns))).int().unique()
        name = batch.device, tuple(batch.tolist())
        if name not in self._origins:
            coordinates = torch.nn.functional.pad(batch[:, None], (0, dimension))
            self._origins.setdefault(name, self.insert(coordinates, (0,) * dimension)[0])
        return self._origins[name]

    def saved(self) -> dict[str, Any]:
        """Only tensors and plain values, in which a map goes by its place in the list."""
        numbers = {each: number for number, each in enumerate(self.values())}
        maps = [
            (*key.get_key(), each.coordinates, [numbers[ancestor] for ancestor in each.ancestors])
            for key, each in self.items()
        ]
        return {
            "maps": maps,
            "origins": [(list(batch), numbers[self[key]]) for (_, batch), key in self._origins.items()],
        }

    @outside_tools
    def restore(self, saved: dict[str, Any], device: torch.device | None = None) -> None:
        """Fills an empty store from what another `saved`, on `device` if that is given."""
        keys: list[CoordinateMapKey] = []
        for stride, string_id, coordinates, ancestors in saved["maps"]:
            parents = [self[keys[number]] for number in ancestors]
            # No inference tensor, and no copy either: a file in torch's older format has yet to fill it.
            coordinates = coordinates.new_empty(0).set_(coordinates).to(device)
            keys.append(self.add(CoordinateMap(coordinates, tuple(stride), parents), string_id))
        for batch, number in saved["origins"]:
            self._origins[self[keys[number]].coordinates.device, tuple(batch)] = keys[number]
