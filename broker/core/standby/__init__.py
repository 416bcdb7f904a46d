"""A pair of brokers: which of them is active, and how the other keeps ready to take over."""
