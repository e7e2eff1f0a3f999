"""Request bodies. OpenAI's are the server's own form, into which other protocols are translated.

They have the extensions of vLLM and llama.cpp. On OpenAI's completion routes a field is honoured,
or cannot change the reply, or is refused by name.
"""

import json
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator

from draftline.server.errors import ApiError, unsupported

Json = dict[str, Any]

_WITHOUT_EFFECT = {
    *("model", "metadata", "store", "service_tier", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "keep_alive"),
    # These only tune samplers that `_NEUTRAL` holds off.
    *("mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold", "dry_base"),
    *("dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
}
# Features that are not implemented, by the value that asks for nothing. So does an empty value.
_NEUTRAL: list[tuple[object, str]] = [
    (0, "mirostat dynatemp_range xtc_probability dry_multiplier top_a n_probs priority"),
    (1, "best_of typical_p tfs_z length_penalty"),
    (-1, "repeat_last_n top_n_sigma"),
    (False, "echo use_beam_search include_stop_str_in_output continue_final_message"),
    (False, "return_tokens timings_per_token"),
    (True, "skip_special_tokens add_generation_prompt"),
    ("none", "tool_choice function_call"),
    ("auto", "tool_choice function_call"),
    (["text"], "modalities"),
]
_ALIASES = {"repeat_penalty": "repetition_penalty", "think": "enable_thinking"}
_LISTED = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)

Stop = Annotated[str, Field(max_length=256)]  # looked for at every step, at all requests' expense
Stops = Annotated[list[Stop], Field(max_length=16), _LISTED]
TokenLimit = Annotated[int, Field(ge=-2)]  # a negative one is the rest of the context
Penalty = Annotated[float, Field(ge=-2, le=2)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Biases = dict[
    Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
]


def text_parts(kind: str) -> BeforeValidator:
    """Lets a string stand for a list with one part of that kind."""
    return BeforeValidator(lambda v: [{"type": kind, "text": v}] if isinstance(v, str) else v)


class Schema(BaseModel, strict=True, allow_inf_nan=False):
    """A JSON object in which null stands for a field's default."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {key: value for key, value in data.items() if value is not None}
        return data


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Schema):
    schema_: Json | bool = Field(default={}, alias="schema")


class ResponseFormat(NamedSchema):
    """The schema is under `json_schema` for chat completions, and at the top for the others."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    def constraint(self) -> Json | bool | None:
        schema = (self.json_schema or self).schema_
        if self.type == "json_object":
            return schema or {"type": "object"}
        return None if self.type == "text" else schema


class StructuredOutputs(Schema, extra="forbid"):
    json_schema: Json | bool | None = Field(default=None, alias="json")
    regex: str | None = None
    choices: list[str] | None = Field(default=None, alias="choice")
    grammar: str | None = None


class TextPart(Schema):
    text: str


class Prediction(Schema):
    content: Annotated[list[TextPart], text_parts("text")] = []


class Sampling(Schema):
    """The fields that every protocol takes."""

    temperature: float | None = Field(None, ge=0)
    top_k: int | None = Field(None, ge=-1, lt=2**31)  # 0 and -1 are off
    top_p: float | None = Field(None, ge=0, le=1)  # 0 leaves the best token
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: int = Field(-1, ge=-(2**63), lt=2**64)  # -1 is random
    stream: bool = False
    user: Any = None  # this and the next two only name the client
    safety_identifier: Any = None
    cache_salt: Any = None
    cache_prompt: bool = True


class Body(Sampling):
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    n_predict: TokenLimit | None = None
    min_tokens: int = Field(0, ge=0, lt=2**31)
    n: int = Field(1, ge=1, le=128)
    stop: Stops = []
    stop_token_ids: list[Annotated[int, Field(ge=0)]] = Field([], max_length=256)
    ignore_eos: bool = False
    logit_bias: Annotated[Biases, BeforeValidator(lambda value: value or {})] = {}
    prediction: Prediction = Prediction()
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    json_schema: Json | bool | None = None
    grammar: str = ""
    prompt_logprobs: Alternatives | None = None
    logprobs_mode: Literal["raw", "penalized", "sampled"] | None = None
    return_token_ids: bool = False
    stream_options: StreamOptions = StreamOptions()


class ChatSwitches(Sampling):
    """The fields that every chat protocol takes."""

    chat_template_kwargs: Json = {}
    enable_thinking: bool | None = None
    literal_messages: bool | None = None


class ChatBody(Body, ChatSwitches):
    messages: list[Json] = Field(fail_fast=True)  # `Task` checks these, and the tools
    tools: list[Json] = Field([], fail_fast=True)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    reasoning_effort: str | None = None
    verbosity: str | None = None

    @classmethod
    def translated(cls, source: ChatSwitches, **fields: Any) -> "ChatBody":
        """Another protocol's request: what it shares with this one, and the rest as `fields`."""
        shared = {name: getattr(source, name) for name in ChatSwitches.model_fields}
        return cls.model_construct(**shared | fields)


class TextBody(Body):
    prompt: Any  # text or token ids, alone or in a list; `Task` checks them
    suffix: str = ""
    echo: bool = False
    logprobs: Alternatives | None = None


_Schema = TypeVar("_Schema", bound=Schema)


def parse_json(data: bytes) -> Json:
    try:
        parsed = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise ApiError(400, "the body must be a JSON object")
    return parsed


def validate(schema: type[_Schema], body: Json) -> _Schema:
    """Ignores unknown fields."""
    try:
        return schema.model_validate(body)
    except ValidationError as error:
        first = error.errors()[0]
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
        param = "".join(steps).removeprefix(".")
        raise ApiError(400, f"{param}: {first['msg']}", param=param) from None


def validate_all(schema: type[_Schema], body: Json) -> _Schema:
    """Refuses an unknown field, unless it asks for nothing."""
    fields: Json = {}
    for key, value in body.items():
        if value is None or (key == "logprobs" and value is False):
            continue
        if (name := _ALIASES.get(key, key)) in schema.model_fields:
            if fields.setdefault(name, value) != value and name in _ALIASES.values():
                raise ApiError(400, f"{name} is given twice, with different values", param=key)
        elif key not in _WITHOUT_EFFECT:
            neutral = [each for each, names in _NEUTRAL if name in names.split()]
            if value not in ("", [], {}, *neutral):
                raise unsupported(key, f"this value of {key}" if neutral else key)
    return validate(schema, fields)
