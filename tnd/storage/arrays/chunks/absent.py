"""Counts the chunks that are not stored, and so read as the fill value."""

from collections.abc import Iterable

from tnd.storage.arrays.readable import Readable

#: The count where a server gives no listing.
UNKNOWN = "unknown"


def count_absent(arrays: Iterable[Readable]) -> int | str:
    counts = [array.storage().get("absent_chunks") or 0 for array in arrays]
    return UNKNOWN if UNKNOWN in counts else sum(counts)
