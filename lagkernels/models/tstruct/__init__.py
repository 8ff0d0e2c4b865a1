"""TStruct (Li et al.): patches mixed by shared temporal structures, and a channel-adaptive head."""

from lagkernels.models.tstruct.model import TStruct

__all__ = ["TStruct"]
