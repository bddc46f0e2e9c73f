"""Keep URLs that hold credentials out of Prefect, which stores and displays every run's parameters.

The `Plain*` types add a rule to the flow's schema, so that the server refuses such a run of a deployment
before creating it. `refuse_credentials` makes the same check in this process.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from stainops.errors import SetupError
from stainops.features.options import FeatureOptions
from stainops.settings import Settings
from stainops.storage.location import CREDENTIALS_IN_URL
from stainops.tiles.options import TileOptions

_ADVICE = "must not hold credentials or a query; set them in the worker's environment"
# The added alternative matches a login before host:port, as in a Ray address.
_PATTERN = rf"{CREDENTIALS_IN_URL}|^\w+:[^@]*@[\w.-]+:\d+$"
_NO_LOGIN: dict[str, Any] = {
    "not": {"description": f"A URL {_ADVICE}", "type": "string", "pattern": _PATTERN}
}
_NO_LOGIN_IN_FIELDS: dict[str, Any] = {"patternProperties": {".": _NO_LOGIN | {"items": _NO_LOGIN}}}

PlainUrl = Annotated[str, Field(json_schema_extra=_NO_LOGIN)]
PlainSettings = Annotated[Settings, Field(json_schema_extra=_NO_LOGIN_IN_FIELDS)]
PlainTiles = Annotated[TileOptions | None, Field(json_schema_extra=_NO_LOGIN_IN_FIELDS)]
PlainFeatures = Annotated[FeatureOptions | None, Field(json_schema_extra=_NO_LOGIN_IN_FIELDS)]


def refuse_credentials(parameters: Mapping[str, Any]) -> None:
    """Raise `SetupError` if any value, at any depth, is a URL with credentials. The error omits the URL."""
    for name, value in parameters.items():
        for part in value if isinstance(value, list | tuple) else [value]:
            if isinstance(part, Mapping):
                refuse_credentials(part)
            elif isinstance(part, str) and re.search(_PATTERN, part):
                raise SetupError(f"{name} {_ADVICE}")
