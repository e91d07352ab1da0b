"""The mapping between external string ids and integer indices."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import overload

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

PAD = "[PAD]"
_CHUNK_SIZE = 1 << 16


def _to_arrow(ids: Iterable[str]) -> pa.Array:
    if isinstance(ids, IdMap):
        return ids.arrow
    if isinstance(ids, pa.Array):
        return ids.cast(pa.large_string())
    return pa.array(list(ids), pa.large_string())


class IdMap:
    """An append-only list of ids, held in one Arrow string array.

    Index 0 is padding, as in RecBole. An erased id keeps its index and becomes the empty string.
    """

    def __init__(self, ids: Iterable[str] = (PAD,)) -> None:
        self.arrow = _to_arrow(ids)

    @classmethod
    def from_buffers(cls, offsets: np.ndarray, utf8: np.ndarray) -> "IdMap":
        """Wrap the arrays that `to_buffers` returned, without copying them.

        Raises:
            ValueError: If the offsets are out of range, or the bytes are not UTF-8.
        """
        if offsets.ndim != 1 or not len(offsets):
            raise ValueError(f"id offsets have shape {offsets.shape}, expected (ids + 1,)")
        buffers = pa.py_buffer(np.ascontiguousarray(offsets, np.int64)), pa.py_buffer(utf8)
        strings = pa.LargeStringArray.from_buffers(len(offsets) - 1, *buffers)
        strings.validate(full=True)
        return cls(strings)

    def to_buffers(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the offsets `(ids + 1,)` int64 and the concatenated UTF-8 bytes, uint8."""
        _, offset_buffer, text_buffer = self.arrow.buffers()
        offsets = np.frombuffer(offset_buffer, np.int64, len(self) + 1, 8 * self.arrow.offset)
        return offsets - offsets[0], np.frombuffer(text_buffer, np.uint8)[offsets[0] : offsets[-1]]

    def __reduce__(self) -> tuple[type["IdMap"], tuple[pa.Array]]:
        return IdMap, (self.arrow,)  # the hash index is valid in this process only

    def __len__(self) -> int:
        return len(self.arrow)

    def __iter__(self) -> Iterator[str]:
        for start in range(0, len(self), _CHUNK_SIZE):
            yield from self[start : start + _CHUNK_SIZE]

    @overload
    def __getitem__(self, index: int | np.integer) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | np.integer | slice) -> str | list[str]:
        if isinstance(index, slice):
            return self.arrow[index].to_pylist()
        return self.arrow[int(index)].as_py()

    def __contains__(self, external_id: str) -> bool:
        return bool(self.to_index([external_id])[0])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IdMap) and self.arrow.equals(other.arrow)

    @cached_property
    def array(self) -> np.ndarray:
        """All ids as Python strings, `(ids,)` object. `take` is cheaper for a subset."""
        return self.arrow.to_numpy(zero_copy_only=False)

    @cached_property
    def ids(self) -> list[str]:
        """All ids as a list."""
        return self.array.tolist()

    @cached_property
    def is_blank(self) -> np.ndarray:
        """A mask `(ids,)` of the erased ids."""
        return pc.binary_length(self.arrow).to_numpy() == 0

    def take(self, indices: np.ndarray) -> np.ndarray:
        """Return the ids at `indices`, as an object array of the same shape."""
        if indices.size > len(self):  # share one string between the repeats of an id
            return self.array[indices]
        selected = self.arrow.take(np.asarray(indices, np.int64).ravel())
        return selected.to_numpy(zero_copy_only=False).reshape(indices.shape)

    @cached_property
    def _hash_index(self) -> tuple[np.ndarray, np.ndarray]:
        """The sorted 64-bit hashes of the ids, and the index that belongs to each.

        This takes 12 bytes an id in each process, where a dict of strings takes about 120. An
        unknown id collides with one of a million known ids with probability 5e-14.
        """
        hashes = np.fromiter(map(hash, self), np.int64, len(self))
        order = hashes.argsort().astype(np.int32)
        return hashes[order], np.where(self.is_blank[order], 0, order)

    def to_index(self, ids: Iterable[str]) -> np.ndarray:
        """Return the index of each id, int64. An unknown or blank id maps to 0."""
        hashes, indices = self._hash_index
        queries = np.fromiter(map(hash, ids), np.int64)
        found = hashes[:-1].searchsorted(queries)
        return (indices[found] * (hashes[found] == queries)).astype(np.int64)

    def encode(self, ids: Iterable[str]) -> tuple["IdMap", np.ndarray]:
        """Append the unknown `ids` in order of first appearance, and look all of them up.

        Only `ids` are hashed into a table, so the cost for the known ids is one scan.

        Returns:
            The extended map (`self` if no id is new), and the index of each id, int64.
        """
        codes, distinct = pd.factorize(ids if isinstance(ids, pd.Series) else pd.Series([*ids]))
        queries = _to_arrow(distinct)
        matches = pc.index_in(self.arrow, queries).fill_null(-1).to_numpy()
        indices = np.full(len(queries), -1)
        indices[matches[matches >= 0]] = np.flatnonzero(matches >= 0)
        if not (is_new := indices < 0).any():
            return self, indices[codes]
        indices[is_new] = len(self) + np.arange(is_new.sum())
        return IdMap(pa.concat_arrays([self.arrow, queries.filter(is_new)])), indices[codes]

    def append_ids(self, ids: Iterable[str]) -> "IdMap":
        """Return the map with the unknown `ids` appended in order of first appearance."""
        return self.encode(ids)[0]

    def take_first(self, count: int) -> "IdMap":
        """Return the map of the first `count` ids."""
        return self if count == len(self) else IdMap(self.arrow[:count])

    def select(self, indices: np.ndarray) -> "IdMap":
        """Return the map of the ids at `indices`, in that order."""
        return IdMap(self.arrow.take(indices))

    def erase(self, indices: np.ndarray) -> "IdMap":
        """Return the map with the ids at `indices` blank. The padding id stays."""
        is_erased = np.zeros(len(self), bool)
        is_erased[indices[indices > 0]] = True
        return IdMap(pc.if_else(is_erased, pa.scalar("", pa.large_string()), self.arrow))
