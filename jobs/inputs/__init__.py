"""Finding and reading what the user gives: sources, class names, reviews and true labels."""
