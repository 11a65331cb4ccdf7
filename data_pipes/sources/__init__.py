"""Whatever users give as a source: which images it has, and the label of each."""
