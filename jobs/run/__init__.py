"""The main job. Its files, in the order in which a run meets them:

- `finished.py`: the entry point, which returns at once if this very run has finished.
- `plan.py`: the quick checks of the settings, the host and the sources.
- `run.py`: the stages, from top to bottom. Start reading here.
- `fit.py`: scoring the web images and training the classifier.
- `comparisons.py`: the baselines, and the accuracy estimate for a run without a test set.
- `results.py`: the tables, model and config of the run directory.
- `arrays.py`: `weakshot.score`, which scores features in memory by the same stages.
"""
