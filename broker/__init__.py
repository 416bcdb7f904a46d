"""The broker: places models on workers and routes every request through them."""
