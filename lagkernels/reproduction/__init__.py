"""Reproduction of the papers' tables: recipe files, a resumable runner and a Markdown report."""

from lagkernels.reproduction.markdown_table import format_markdown_table
from lagkernels.reproduction.recipes import Cell, read_recipes
from lagkernels.reproduction.result_store import ResultStore
from lagkernels.reproduction.runner import run_cells

__all__ = ["Cell", "ResultStore", "format_markdown_table", "read_recipes", "run_cells"]
