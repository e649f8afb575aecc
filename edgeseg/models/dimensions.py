"""Integer and float types with the valid ranges of a model's settings."""

from typing import Annotated

from pydantic import Field

Width = Annotated[int, Field(ge=1, le=16384)]
Count = Annotated[int, Field(ge=1, le=256)]
Depth = Annotated[int, Field(ge=0, le=256)]
Epsilon = Annotated[float, Field(gt=0, lt=1)]

StageWidths = tuple[Width, Width, Width, Width]
StageCounts = tuple[Count, Count, Count, Count]
StageDepths = tuple[Depth, Depth, Depth, Depth]

STAGE_STRIDES = (4, 8, 16, 32)
