"""Stages: each turns stored artifacts and its slice of the config into one new artifact.

- `backbone.py`, `pack.py`: bringing the weights and the sources into the store.
- `review/`: applying the user's verdicts, and indexing the images for the review app.
- `duplicates.py`, `copies.py`: finding copies, and what a run does about them.
- `embed.py`: features and their PCA.
- `words/`: what the class names and the captions say about the images.
- `scores.py`: the stage that every method scores in, and the kNN search.
- `training.py`, `classifier.py`, `simnet.py`: the training loop as a stage, and its two uses.
- `cross_fit.py`: fine-tuned features, each from a network that did not train on its image.
- `calibrate.py`: the classifier's temperature, and its "none of these".
- `evaluate.py`: accuracy, calibration error, and SimNet's pair metrics.
- `subsets.py`: sets made from the rows of other sets.
"""
