"""`weakshot submit`: any command, run on a Ray cluster through the Jobs API.

`client` asks the cluster about itself, ships what it lacks, and follows the job. `entry` is what
runs there.
"""
