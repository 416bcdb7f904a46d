"""A request's way through a pipeline: admission, scheduling, caching and its events."""
