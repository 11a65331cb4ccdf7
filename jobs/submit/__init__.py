"""`weakshot submit`: any command, run on a Ray cluster through the Jobs API.

- `request.py`: parsing the command here, and finding its paths.
- `client.py`: asking the cluster about itself, then starting the job and following it.
- `requirements.py`, `shipping.py`: the packages and the inputs that the cluster lacks.
- `entry.py`: what runs on the cluster.
"""
