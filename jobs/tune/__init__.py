"""`weakshot tune`: a `space` of settings, `validation` data to score them on, and the `search`."""
