"""Whatever users give as a source: which images it has, and the label of each.

- `spec`: parses a source as the user typed it (a "SRC").
- `kinds`: the entry point, which tells what kind of source that is and opens it.
- `listing`: the list of files that folders, zips and tables all become.
- `folders` and `zips`: a folder for each class.
- `tables`, `rows` and `lookup`: a table's columns, its cells, and the files that it names.
- `shards` and `tars`: other tools' WebDataset shards.
- `npz`: features in place of images.
- `text`: reads users' text files.
"""
