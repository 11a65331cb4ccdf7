"""Whole commands: their scale, their faults and their agreement across devices."""
