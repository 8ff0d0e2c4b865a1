"""Dispatch, validation and launch support that all ops share."""
