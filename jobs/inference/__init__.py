"""Using a finished run.

- `model.py`: the classifiers that `weakshot.load` returns.
- `predict.py`: the `predict` command.
- `export/`: the `export` command.
"""
