"""Whole commands: their scale, their faults and their agreement across devices.

- `scale.py`, `pair_memory.py`, `report_size.py`, `tuning.py`: time, memory and size.
- `ingest.py`, `pillow_peer.py`, `formats.py`: packing, reading from S3, and odd image files.
- `faults.py`, `agreement.py`: jobs on separate hosts that lose nodes and links.
"""
