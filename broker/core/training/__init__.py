"""Training jobs, which run on the pipelines of served models, beside their schedulers."""
