"""Between text and token ids: templates, tokenizing, detokenising and stop strings."""
