"""The pictures in prompts: their encoded tiles, and the rows that those take."""
