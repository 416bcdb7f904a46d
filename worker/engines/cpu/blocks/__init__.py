"""The phases of each kind of block. A block reads the hidden state, and leaves its result in `outputs`."""
