"""Utilities that depend on no other package. Empty, so that `--help` imports no torch."""
