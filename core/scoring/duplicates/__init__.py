"""Finding copies of images. Cheap searches propose pairs, and each pair's pixels decide.

| Relation | Proposed by | Decided by |
|---|---|---|
| A copy: resized or re-encoded | `sketches` | `copies` |
| An edit: also mirrored, cropped, framed, retouched or marked | `candidates` | `edits` |
"""

SKETCH_SIDE = 16
SKETCH_BYTES = SKETCH_SIDE**2 + 8
