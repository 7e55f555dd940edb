"""gzip and zstd streams. Readers go by the first bytes, and notice a missing end."""

import gzip
import io
import zlib
from collections.abc import Iterator
from typing import IO, Literal, cast

Compression = Literal["gzip", "zstd"]

_MAGIC: dict[Compression, bytes] = {"gzip": b"\x1f\x8b", "zstd": b"\x28\xb5\x2f\xfd"}
_CHUNK = 1 << 18
# zstd cannot cap the output of one call, and four bytes can stand for 128 KiB.
_ZSTD_INPUT = 256


class CorruptStreamError(Exception):
    """The compressed bytes are wrong. Bytes that are only missing raise EOFError."""


def compressing(file: IO[bytes], compression: Compression) -> IO[bytes]:
    """Closing the result ends the stream and leaves `file` open."""
    if compression == "gzip":
        return cast(IO[bytes], gzip.GzipFile("", "wb", compresslevel=3, fileobj=file, mtime=0))
    import zstandard

    return zstandard.ZstdCompressor(write_checksum=True).stream_writer(file, closefd=False)


def detect(start: bytes) -> Compression | None:
    for compression, magic in _MAGIC.items():
        if start.startswith(magic):
            return compression
        if magic.startswith(start):
            raise EOFError
    return None


def decompressed(file: io.BufferedReader, compression: Compression) -> Iterator[bytes]:
    """Chunks of bounded size, none of them empty."""
    return _gunzip(file) if compression == "gzip" else _unzstd(file)


def _gunzip(file: io.BufferedReader) -> Iterator[bytes]:
    try:
        with gzip.GzipFile(fileobj=file) as stream:
            while chunk := stream.read(_CHUNK):
                yield chunk
    except (gzip.BadGzipFile, zlib.error) as error:
        raise CorruptStreamError(error) from error


def _unzstd(file: io.BufferedReader) -> Iterator[bytes]:
    import zstandard

    decompressor = zstandard.ZstdDecompressor()
    data = file.read(_ZSTD_INPUT)
    try:
        while data:
            frame = decompressor.decompressobj()
            while not frame.eof:
                if not data:
                    raise EOFError
                if chunk := frame.decompress(data):
                    yield chunk
                data = (frame.unused_data if frame.eof else b"") or file.read(_ZSTD_INPUT)
    except zstandard.ZstdError as error:
        raise CorruptStreamError(error) from error
