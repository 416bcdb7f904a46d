"""Each API is a translation: of its request into an `Ask`, and of the `Update`s into its own reply."""
