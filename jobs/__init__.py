"""What users ask for. Each package imports only from those listed after it.

- `cli`, `api`: the command line and the Python functions.
- `submit`: running any command on a Ray cluster.
- `review`, `tune`, `reproduce`, `tools`: the commands beside the main job.
- `run`: the main job. Start reading at `run/run.py`.
- `methods`, `inference`, `report`: scoring methods, using a trained model, and report.html.
- `stages`: the resumable steps that runs and methods are made of.
- `pipeline`: the `Splits` and `RunContext` that every stage takes.
- `inputs`, `config`, `output`: reading the user's files and settings, and writing results.
"""
