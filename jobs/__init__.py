"""What users ask for: the config, stages, commands and reports."""
