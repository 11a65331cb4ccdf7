"""The usual tools that the speed cases are timed against."""
