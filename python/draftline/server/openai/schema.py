"""The bodies of OpenAI's completion requests, with the extensions of vLLM and llama.cpp.

A field is honoured, or cannot change the reply, or is refused by name. None is dropped in silence.
"""

import json
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from draftline.server.errors import ApiError, unsupported

_WITHOUT_EFFECT = {
    *("model", "metadata", "store", "service_tier", "parallel_tool_calls", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "keep_alive"),
    # These only tune samplers that `_NEUTRAL` holds off.
    *("mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold", "dry_base"),
    *("dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
}
# Features that are not implemented, by the value that asks for nothing. So does an empty value.
_NEUTRAL: list[tuple[object, str]] = [
    (0, "mirostat dynatemp_range xtc_probability dry_multiplier top_a n_probs priority"),
    (1, "n best_of typical_p tfs_z length_penalty"),
    (-1, "repeat_last_n top_n_sigma"),
    (False, "echo use_beam_search include_stop_str_in_output continue_final_message"),
    (False, "return_tokens timings_per_token"),
    (True, "skip_special_tokens add_generation_prompt"),
    ("none", "tool_choice function_call"),
    ("auto", "tool_choice function_call"),
    ({"type": "text"}, "response_format"),
    (["text"], "modalities"),
]
_ALIASES = {"repeat_penalty": "repetition_penalty", "think": "enable_thinking"}
_LISTED = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)

Stop = Annotated[str, Field(max_length=256)]  # looked for at every step, at all requests' expense
TokenLimit = Annotated[int, Field(ge=-2)]  # a negative one is the rest of the context
Penalty = Annotated[float, Field(ge=-2, le=2)]
Alternatives = Annotated[int, Field(ge=0, le=20)]


class StreamOptions(BaseModel, strict=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Body(BaseModel, strict=True, allow_inf_nan=False):
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    n_predict: TokenLimit | None = None
    min_tokens: int = Field(0, ge=0)
    temperature: float = Field(1.0, ge=0)
    top_k: int = Field(0, ge=-1, lt=2**31)  # 0 and -1 are off
    top_p: float = Field(1.0, ge=0, le=1)  # 0 leaves the best token
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, gt=0)
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    seed: int = Field(-1, ge=-(2**63), lt=2**64)  # -1 is random
    stop: Annotated[list[Stop], Field(max_length=16), _LISTED] = []
    stop_token_ids: list[Annotated[int, Field(ge=0)]] = Field([], max_length=256)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: Any = None  # this and the next two only name the client
    safety_identifier: Any = None
    cache_salt: Any = None
    cache_prompt: bool = True


class ChatBody(Body):
    messages: list[dict[str, Any]] = Field(fail_fast=True)  # the tokenizer normalizes them
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    chat_template_kwargs: dict[str, Any] = {}
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    verbosity: str | None = None
    literal_messages: bool | None = None


class TextBody(Body):
    prompt: Any  # text or token ids, alone or in a list; `Task` checks them
    logprobs: Alternatives | None = None


_Body = TypeVar("_Body", bound=Body)


def parse_body(schema: type[_Body], data: bytes) -> _Body:
    try:
        parsed = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise ApiError(400, "the body must be a JSON object")
    fields: dict[str, Any] = {}
    for key, value in parsed.items():
        if value is None or key in _WITHOUT_EFFECT or (key == "logprobs" and value is False):
            continue
        if (name := _ALIASES.get(key, key)) not in schema.model_fields:
            neutral = [each for each, names in _NEUTRAL if name in names.split()]
            if value not in ("", [], {}, *neutral):
                raise unsupported(key, f"this value of {key}" if neutral else key)
        elif fields.setdefault(name, value) != value and name in _ALIASES.values():
            raise ApiError(400, f"{name} is given twice, with different values", param=key)
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
        param = "".join(steps).removeprefix(".")
        raise ApiError(400, f"{param}: {first['msg']}", param=param) from None
