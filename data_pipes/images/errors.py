"""Why a file cannot be used. Listing a source needs this, and must not import a decoder."""

UNREADABLE = "cannot be read"
"""How the reason starts when the fault lies with the storage or the host, and may pass."""
MAX_FILE_BYTES = 512 << 20


class BadImage(ValueError):
    """A file that cannot be used. The message is the reason."""


def check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise BadImage(f"larger than {MAX_FILE_BYTES >> 20} MiB")
