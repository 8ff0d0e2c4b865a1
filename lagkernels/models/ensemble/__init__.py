"""The `auto` ensemble, and the models that are one of its members."""
