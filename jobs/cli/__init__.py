"""The command line: one file for each command, and their table in `app.py`.

A command imports what it needs when it runs, so that help prints without loading torch.
"""
