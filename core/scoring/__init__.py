"""Features in, a score for each image out.

- `auto`: the default method, a probabilistic model of how labels go wrong.
- `simtrans`: SimTrans's weights, from SimNet's similarities within a class.
- `relevance`: the GCN cleaner, SimNoiPro and their baselines, which need a few clean images.
- `calibration`: fitting a trained head's temperature and its "none of these".
- `review`: learning from a reviewer's answers, and choosing what to ask.
- `duplicates`: finding copies and edits of one picture.
"""
