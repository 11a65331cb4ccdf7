"""Finding copies of images. Cheap searches propose pairs, and each pair's pixels decide.

| Relation | Proposed by | Decided by |
|---|---|---|
| A copy: resized or re-encoded | `sketches` | `copies` |
| An edit: also mirrored, cropped, framed, retouched or marked | `candidates` | `edits` |
"""
