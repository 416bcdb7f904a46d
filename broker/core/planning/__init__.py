"""Which worker holds which layers. Pure functions; docs/planning.md explains them."""
