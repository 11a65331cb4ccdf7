"""The command line: `commands/` has one file for each command.

`app.py` has the table of commands, and `options.py` the options that they share. A command imports
what it needs when it runs, so that help prints without loading torch.
"""
