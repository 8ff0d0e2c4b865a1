"""Adapters of the models to other libraries. Each submodule is imported separately."""
