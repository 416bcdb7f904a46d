"""What the broker keeps on disk across restarts."""
