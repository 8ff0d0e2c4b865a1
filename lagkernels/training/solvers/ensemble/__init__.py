"""The fit of the `auto` ensemble: sampling, ridge regressions, validation and weights."""
