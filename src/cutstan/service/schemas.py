"""Request and response bodies. Their class and field names are part of the OpenAPI document."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from cutstan.settings import COUNT_LIMITS

_EXAMPLE_REQUEST: dict[str, Any] = {
    "model": "data { real y; real z; } parameters { real phi; real theta; } model { phi ~ normal(0, 1); "
    "theta ~ normal(0, 1); y ~ normal(phi, 1); z ~ normal(phi + theta, 1); }",
    "cut": {"trusted": ["y"], "suspect": ["z"]},
    "data": {"y": 0.5, "z": 2.0},
}


def _create_count_field(name: str, description: str | None = None) -> Any:
    minimum, maximum = COUNT_LIMITS[name]
    return Field(None, ge=minimum, le=maximum, description=description)


class ModelRequest(BaseModel):
    """Fields hold file contents, never paths."""

    model_config = ConfigDict(
        extra="forbid", strict=True, ser_json_inf_nan="constants", json_schema_extra={"examples": [_EXAMPLE_REQUEST]}
    )

    model: str = Field(description="The text of the joint Stan program.")
    cut: str | dict[str, Any] = Field(description="The text of a cut file, or the same as an object.")
    data: str | dict[str, Any] | None = Field(
        default=None, description="An object, or the text of a JSON or Rdump file."
    )
    includes: dict[str, str] = Field({}, description="The text of each file that `#include` may name.")
    name: str = Field("model.stan", pattern=r"^[^\x00-\x1f\x7f]{1,200}$", description="A label for the program.")


class JobRequest(ModelRequest):
    """The other fields are the arguments of `CutModel.sample`."""

    draws: int | None = _create_count_field("draws", "Over all chains.")
    chains: int | None = _create_count_field("chains")
    seed: int | None = _create_count_field("seed")
    threads: int | None = _create_count_field("threads", "Cores to use. By default, a fraction of the free cores.")
    engine: Literal["auto", "stanli", "cmdstan"] | None = None
    child_draws: int | None = _create_count_field("child_draws")
    iter_warmup: int | None = _create_count_field("iter_warmup")
    adapt_delta: Annotated[float, Field(gt=0, lt=1)] | None = None
    max_treedepth: int | None = _create_count_field("max_treedepth")
    metric: Literal["diag", "dense", "low_rank"] | None = None
    inits: Annotated[float, Field(ge=0, allow_inf_nan=False)] | dict[str, Any] | None = None
    inner_length: int | None = _create_count_field("inner_length")
    thin: int | None = _create_count_field("thin")
    modules: dict[str, dict[str, Any]] | None = Field(default=None, description="Options by module name.")


class Problem(BaseModel):
    detail: str


class ModuleProgress(BaseModel):
    phase: str
    done: int
    total: int


class Job(BaseModel):
    id: str
    name: str
    state: Literal["queued", "running", "finished", "failed", "cancelled"] = "queued"
    submitted: str = Field(description="In ISO 8601.")
    seed: int
    threads: int | None = Field(default=None, description="As requested.")
    progress: dict[str, ModuleProgress] = {}
    passed: bool | None = Field(default=None, description="Whether a finished job passed its diagnostics.")
    error: str | None = Field(default=None, description="Why a job failed.")


class PlanStep(BaseModel):
    name: str
    observes: list[str]
    infers: list[str]
    copies: list[str]
    given: list[str]
    influence: dict[str, float]


class PlanEdge(BaseModel):
    parent: str
    child: str
    shares: list[str]
    is_fixed: bool


class PlanAnswer(BaseModel):
    text: str
    formula: str
    notes: list[str]
    steps: list[PlanStep]
    edges: list[PlanEdge]


class Files(BaseModel):
    files: dict[str, str] = Field(description="What `cutstan translate` writes: each file's text by its name.")


class Verdict(BaseModel):
    passed: bool
    failures: list[str]


class Summary(Verdict):
    summary: list[dict[str, str | float | None]] = Field(description="A row per scalar. Null stands for NaN or ±inf.")


class Diagnostics(Verdict):
    modules: list[dict[str, Any]]
