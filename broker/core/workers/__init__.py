"""The workers as the broker knows them: who is there, how fast, what each holds, and who has failed."""
