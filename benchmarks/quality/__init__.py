"""How well wrong labels and copies are found, on tasks where the truth is known."""
