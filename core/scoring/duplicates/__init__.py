"""Finding copies of images. Cheap searches propose pairs, and each pair's pixels decide.

| Relation | Proposed by | Decided by |
|---|---|---|
| A copy: resized or re-encoded | `sketches` | `copies` |
| An edit: also mirrored, cropped, framed, retouched or marked | `candidates` | `edits` |

`placement` gives `edits` its first alignment, `scenes` tells edits from other frames of a fixed
camera, and `filters` holds the image filters of `copies` and `edits`.

A sketch is a tiny thumbnail that packing stores for each image. A "level" is one step of an 8-bit
pixel value, and a "cell" is a square of `filters.CELL` pixels a side.
"""

SKETCH_SIDE = 16
SKETCH_BYTES = SKETCH_SIDE**2 + 8  # The grey pixels, then the Cb and Cr of each quarter.
