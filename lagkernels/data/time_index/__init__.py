"""Frequency inference, time encoding and row alignment."""
