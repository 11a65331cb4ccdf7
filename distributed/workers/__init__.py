"""`Workers`, which runs work in this process or on Ray, and recovers from lost workers."""
