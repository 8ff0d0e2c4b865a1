"""`python -m lagkernels`."""

from lagkernels.cli import main

main()
