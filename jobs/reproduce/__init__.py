"""The papers' tables and figures, each from a recipe."""
