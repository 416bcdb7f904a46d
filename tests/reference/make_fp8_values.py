"""Writes what torch makes of each byte as an 8-bit float. Run it with torch installed, given the file to write."""

import json
import math
import sys
from pathlib import Path

import torch

TYPES = {"F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu}

every_byte = torch.arange(256, dtype=torch.uint8)
values = {name: every_byte.view(dtype).float().tolist() for name, dtype in TYPES.items()}
without_nan = {name: [None if math.isnan(value) else value for value in row] for name, row in values.items()}
Path(sys.argv[1]).write_text(json.dumps(without_nan) + "\n")
