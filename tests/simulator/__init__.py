"""The real broker, worker and client cores on a virtual clock, joined through the real codec.

A seed determines a whole run: `scenario` makes a cluster and a workload of it, `faults` disturbs them, `invariants`
watches every event and `verdict` judges the end. Directed tests drive a `cluster.Cluster` themselves.

    python -m tests.simulator --seeds 10000 --jobs 2
"""
