"""The baselines that also learn from the base classes. Each file is named after its baseline.

`fusion.py` and `metric_sources.py` hold two each.
"""
