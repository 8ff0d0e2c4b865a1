"""SearchCast: ridge regressions with searched preprocessing, stored as one linear module."""

from lagkernels.models.searchcast.model import VARIANCE_EPSILON, SearchCast
from lagkernels.models.searchcast.search_space import Cell, SearchResult, SearchSpace, Setting

__all__ = ["VARIANCE_EPSILON", "Cell", "SearchCast", "SearchResult", "SearchSpace", "Setting"]
