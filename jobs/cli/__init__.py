"""The command line: one file for each command, named after it.

`app.py` has the table of commands, and `options.py` the options that they share. A command imports
what it needs when it runs, so that help prints without loading torch.
"""
