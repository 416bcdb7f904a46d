"""The HTTP APIs. Each translates its request into a `CompletionRequest`, and the `Completion` into its response."""
