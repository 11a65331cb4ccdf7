"""What a command writes: the terminal, logs, tables and folders, without harming a user's files."""
