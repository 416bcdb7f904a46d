"""The arithmetic of each kind of block, which takes normalised rows, and returns what is added to the hidden state."""
