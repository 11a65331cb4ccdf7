"""Stages: each turns stored artifacts and its slice of the config into one new artifact."""
