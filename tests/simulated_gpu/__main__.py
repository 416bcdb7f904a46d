"""`shardctl` on a machine that has the simulated card."""

from shardctl.cli import main
from tests.simulated_gpu import plug_in

plug_in()
main()
