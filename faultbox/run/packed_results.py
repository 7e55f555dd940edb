"""A run's results in little memory. They are all kept until its bundle is written."""

import pickle
import zlib
from collections.abc import MutableSequence
from typing import Any

from faultbox.model.results import TestResult

_WINDOW = 1 << 15


class PackedResults(MutableSequence[TestResult]):
    """Each read gives a copy, so a result that is changed must be put back."""

    def __init__(self) -> None:
        self._packed: list[bytes] = []
        # The first result, which later ones resemble, is their dictionary.
        self._model = b""

    def __len__(self) -> int:
        return len(self._packed)

    def __getitem__(self, index: Any) -> Any:
        found = self._packed[index]
        return list(map(self._unpack, found)) if isinstance(index, slice) else self._unpack(found)

    def __setitem__(self, index: Any, value: Any) -> None:
        is_slice = isinstance(index, slice)
        self._packed[index] = list(map(self._pack, value)) if is_slice else self._pack(value)

    def __delitem__(self, index: int | slice) -> None:
        del self._packed[index]

    def insert(self, index: int, value: TestResult) -> None:
        self._packed.insert(index, self._pack(value))

    def _pack(self, result: TestResult) -> bytes:
        data = pickle.dumps(result)
        self._model = self._model or data[:_WINDOW]
        packer = zlib.compressobj(zdict=self._model)
        return packer.compress(data) + packer.flush()

    def _unpack(self, packed: bytes) -> TestResult:
        result: TestResult = pickle.loads(zlib.decompressobj(zdict=self._model).decompress(packed))
        return result
