"""A model's files: finding them, listing their tensors, and downloading and caching those."""
