"""A client's decisions, without I/O: what has arrived, what is missing, and how to carry on after a break."""
