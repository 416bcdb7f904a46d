"""Encoders: layers in which every row of a text or a tile sees all the others, and nothing is cached."""
