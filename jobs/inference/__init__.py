"""Using a finished run: loading its model, `predict` and `export`."""
