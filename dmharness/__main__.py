"""`python -m dmharness`."""

from dmharness.cli import main

main()
