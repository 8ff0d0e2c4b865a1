"""Readers and writers of files, frames and arrays."""
