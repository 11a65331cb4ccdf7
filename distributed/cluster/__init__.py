"""Starting or joining a Ray cluster, and asking what it has."""
