"""The baselines that learn from the web set alone."""
