"""Why a file cannot be used. Listing a source needs this, and must not import a decoder."""

UNREADABLE = "cannot be read"
"""How the reason starts when the fault lies with the storage or the host, and may pass."""
MAX_FILE_BYTES = 512 << 20
"""A file is read whole, by each of many threads, so its size must be bounded."""


class BadImage(ValueError):
    """A file that cannot be used. The message is the reason."""


def check_size(size: int) -> None:
    """Raise `BadImage` if a file of `size` bytes is too large to read."""
    if size > MAX_FILE_BYTES:
        raise BadImage(f"larger than {MAX_FILE_BYTES >> 20} MiB")
