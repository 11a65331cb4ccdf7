"""`weakshot bench`: each hot path beside its fastest peers. A group of cases is one module.

It runs on a minimal GPU host, so anything that such a host lacks is imported where it is used.
"""
