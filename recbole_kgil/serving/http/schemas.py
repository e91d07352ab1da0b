"""Request and response bodies, for the OpenAPI document. `serving.query` validates requests."""

from typing import Any

from pydantic import BaseModel, Field

from recbole_kgil.options.serving import (
    AudienceParameters,
    ExplainParameters,
    JsonId,
    RecommendParameters,
    ScoreOptions,
)
from recbole_kgil.serving.http import limits

RecommendRequest = RecommendParameters
AudienceRequest = AudienceParameters
ExplainRequest = ExplainParameters

_PROPERTY_LIMITS = {
    "k": {"maximum": limits.MAX_K},
    "top": {"maximum": limits.MAX_TOP},
    "pairs": {"maxItems": limits.MAX_ROWS},
    "similar_to": {"maxItems": limits.MAX_USERS},
}


class ScoreRequest(ScoreOptions):
    pairs: list[tuple[JsonId, JsonId]] = Field(description="(user, item) pairs")


class Recommendation(BaseModel):
    user: str | None = None
    similar_to: str | None = Field(None, description="instead of user")
    rank: int
    item: str
    score: float
    name: str | None = Field(None, description="with reasons")
    reason: str | None = Field(None, description="with reasons")


class ResponseBody(BaseModel):
    warnings: list[str] = Field([], description="absent if there is none")


class RecommendResponse(ResponseBody):
    recommendations: list[Recommendation]


class AudienceMember(BaseModel):
    item: str
    rank: int
    user: str
    score: float


class AudienceResponse(ResponseBody):
    audience: list[AudienceMember]


class ScoredPair(BaseModel):
    user: str
    item: str
    score: float | None = Field(description="null for an unknown item")


class ScoreResponse(ResponseBody):
    scores: list[ScoredPair]


class ExplainResponse(ResponseBody):
    model: str
    user: str
    item: str
    item_name: str
    score: float
    reason: str
    values_are: str
    lifts: dict[str, float]
    descriptions: dict[str, str]
    rows: list[dict[str, Any]]


class HealthResponse(BaseModel):
    status: str
    run: str | None = Field(None, description="the run directory's name, if authenticated")
    model: str | None = None


class ErrorResponse(BaseModel):
    error: str


def build_route_metadata(
    request: type[BaseModel], example: dict, response: type[BaseModel]
) -> dict[str, Any]:
    """Return the OpenAPI keywords of a route that parses its own body."""
    schema = request.model_json_schema()
    for name in schema["properties"].keys() & _PROPERTY_LIMITS:
        schema["properties"][name] |= _PROPERTY_LIMITS[name]
    content = {"application/json": {"schema": schema, "example": example}}
    errors = {
        400: "The request is invalid, or exceeds a limit",
        401: "The token is missing or wrong",
        413: f"The body exceeds {limits.MAX_BODY_BYTES:,} bytes",
    }
    responses = {
        status: {"model": ErrorResponse, "description": text} for status, text in errors.items()
    }
    return {
        "openapi_extra": {"requestBody": {"required": True, "content": content}},
        "responses": {200: {"model": response}, **responses},
    }
