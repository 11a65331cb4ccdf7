"""How well wrong labels and copies are found, on tasks where the truth is known.

- `tasks.py`, `peers.py`: `auto` beside cleanlab and an oracle.
- `planted.py`: `auto` on many kinds of planted noise.
- `detection.py`: the figures that those report.
- `open_set.py`: the calibration of `predict`, and its "none of these".
- `duplicates.py`, `edits.py`: finding resized and edited copies.
- `simtrans.py`: what SimTrans's two shortcuts cost.
"""
