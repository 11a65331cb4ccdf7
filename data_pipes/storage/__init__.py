"""Local paths and fsspec URLs behind one interface."""
