"""Check that the tiny checkpoints give the same answers after llama.cpp's own converter.

Usage: python -m tests.reference.check_gguf LLAMA_CPP_FOLDER PYTHON_WITH_TORCH

It needs the `mlx` extra.
It also writes gguf.jsonl afresh, from which the tests make such files without llama.cpp.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    llama_cpp, python = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([python, Path(__file__).with_name("convert_to_gguf.py"), llama_cpp, scratch], check=True)

        from tests.gguf_files import DELEGATED, DROPPED, RECORDS, write_twin  # reads the new record
        from tests.worker.engines.test_gguf import SAME, difference

        differences = []
        for name in RECORDS:
            twin = write_twin(Path(scratch, name), name)
            differences.append(difference(Path(scratch, f"{name}.gguf"), twin, "mlx" if name in DELEGATED else "cpu"))
            note = f"with {DROPPED[name]}, as the converter drops its own" if name in DROPPED else ""
            print(f"{name:24} {differences[-1]:.1e} {note}")
    sys.exit(not all(each < SAME for each in differences))
