"""Which models are served, and when their pipelines are started, moved or given up."""
