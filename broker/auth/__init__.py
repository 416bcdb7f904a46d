"""Who may connect: the cluster's keys, and their check at each handshake."""
