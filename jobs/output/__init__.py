"""What a command writes, without harming a user's files.

- `display.py`, `logs.py`, `summary.py`: progress bars, the log, and a run's closing lines.
- `targets.py`: checking and locking the folders and files that a command writes to.
- `run_files.py`: the files of a run directory, which are replaced as a whole.
- `gallery_files.py`: where the store keeps the index that the review app reads.
- `new_folder.py`: filling a new folder, all or nothing.
- `tables.py`, `curves.py`, `versions.py`: CSV files, TensorBoard curves and library versions.
"""
