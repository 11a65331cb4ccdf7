"""The baselines that learn from the web set alone. Each file is one, named after it."""
