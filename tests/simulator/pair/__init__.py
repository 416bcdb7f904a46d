"""The simulator with two brokers, of which one stands by."""
