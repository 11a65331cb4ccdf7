"""The baselines that also learn from the base classes."""
