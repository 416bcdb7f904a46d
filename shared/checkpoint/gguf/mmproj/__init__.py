"""The file in which llama.cpp keeps a vision tower, apart from its language model."""
