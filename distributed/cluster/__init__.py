"""Starting or joining a Ray cluster, and asking what it has.

- `connect`: joins a cluster or starts an embedded one, and sizes each worker.
- `capacity`: the cluster's nodes and resources, and whether its autoscaler can add more.
- `placement`: finds room for a training group.
- `nodes`: runs a function on the head or on every node.
- `ray_jobs`: the client of the Ray Jobs API.
- `probe`: the small job that inspects a cluster before `submit` sends the real one.
"""
