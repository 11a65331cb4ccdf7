"""Packing as a user would write it, with Pillow and webdataset's ShardWriter."""

import io
from pathlib import Path

import webdataset
from PIL import Image, ImageOps


def write_shards(files: list[str], pattern: str, short_side: int = 256) -> int:
    """Decode fully, turn upright, convert, cap the short side and re-encode. Returns the count."""
    written = 0
    with webdataset.ShardWriter(pattern, maxcount=1024, verbose=0) as shards:
        for path in map(Path, files):
            try:
                with Image.open(path) as opened:
                    opened.draft("RGB", (short_side, short_side))
                    ImageOps.exif_transpose(opened, in_place=True)
                    image = opened if opened.mode == "RGB" else opened.convert("RGB")
                    scale = min(1, short_side / min(image.size))
                    image = image.resize((round(image.width * scale), round(image.height * scale)))
            except (OSError, Image.DecompressionBombError):
                continue
            buffer = io.BytesIO()
            image.save(buffer, "JPEG", quality=90)
            label = path.parent.name
            about = {"source": f"{label}/{path.name}", "label": label}
            shards.write(
                {"__key__": path.stem, "jpg": buffer.getvalue(), "cls": int(label), "json": about}
            )
            written += 1
    return written
