"""Check the tinygrad engine on a GPU, and measure it beside llama.cpp's CUDA build. It needs no network.

Run it once with --prepare where there is one, and take shardctl's folder to the GPU.
"""

# Until the bundle is unpacked, only the standard library can be imported.
import os
import sys

from benchmarks.gpu import bundle
from benchmarks.gpu.options import Options, parse_options
from benchmarks.programs import BenchmarkError


def main() -> None:
    options = parse_options(sys.argv[1:], __doc__)
    try:
        if options.prepare:
            left_out = [*options.without, *(() if options.complete else bundle.LARGE)]
            bundle.prepare(options.bundle, options.python_version, left_out)
            return
        folders = [bundle.ROOT / "src", bundle.ROOT, bundle.unpack(options.bundle, options.work)]
        _hide_other_cards(options)
    except (BenchmarkError, OSError) as error:
        sys.exit(str(error))
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, folders))
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or compiling Python would count in every start
    os.execv(sys.executable, [sys.executable, "-m", "benchmarks.gpu.schedule", *sys.argv[1:]])


def _hide_other_cards(options: Options) -> None:
    """llama.cpp would spread a model over all of them."""
    if options.card is None:
        return
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    card = str(options.card)
    if listed is not None:
        visible = [entry.strip() for entry in listed.split(",") if entry.strip()]
        if options.card >= len(visible):
            raise BenchmarkError(f"CUDA_VISIBLE_DEVICES is {listed!r}, which has no card {options.card}.")
        card = visible[options.card]
    os.environ["CUDA_VISIBLE_DEVICES"] = card
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # as nvidia-smi counts


if __name__ == "__main__":
    main()
