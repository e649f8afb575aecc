"""The base class of recipes and model configurations."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from edgeseg.errors import EdgesegError

UnitFraction = Annotated[float, Field(ge=0, lt=1)]


class Settings(BaseModel):
    """An immutable pydantic model that raises EdgesegError for an unknown key or invalid value."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            first_error = error.errors()[0]
            name = first_error["loc"][0]
            if first_error["type"] == "extra_forbidden":
                valid_names = ", ".join(key for key in type(self).model_fields if key != "kind")
                raise EdgesegError(
                    f"'{name}' is not a setting.", f"Choose from: {valid_names}."
                ) from None
            raise EdgesegError(
                f"The setting {name} cannot be {values.get(str(name))!r}.", f"{first_error['msg']}."
            ) from None
