from collections.abc import Callable, Sequence
from enum import Enum
from os import PathLike
from pathlib import Path
from typing import Any, Protocol, type_check_only

import numpy as np
from numpy.typing import NDArray

class TensorInfo:
    name: str
    shape: tuple[int, ...]
    type: str
    nbytes: int

class GgufFile:
    def __init__(self, path: str | PathLike[str]) -> None: ...
    path: Path
    def metadata(self) -> dict[str, Any]: ...
    def tensors(self) -> list[TensorInfo]: ...
    def tensor_bytes(self, name: str) -> bytes: ...

def encode_k_quant(
    type: int,
    values: NDArray[np.float32],
    importance: NDArray[np.float32],
    blocks: NDArray[np.uint8],
) -> None: ...

class KvType(Enum):
    F16 = 0
    Q8 = 1

class Description:
    role: str
    architecture: str
    layers: int
    hidden_size: int
    vocabulary: int
    context: int
    cache_bytes_per_token: int
    aux_depths: list[int]
    block_size: int
    cache_windows: list[int]
    latent_window: int
    recurrent_layers: int
    state_bytes_per_token: int
    cpu_weight_bytes: int
    cuda_weight_bytes: int
    def state_bytes(self, length: int) -> int: ...

def describe(file: GgufFile | str | PathLike[str], kv_type: KvType = ...) -> Description: ...

class DeviceOptions:
    def __init__(
        self,
        device: str,
        threads: int = 0,
        kernels: str = "",
        kv_type: KvType = ...,
        gpu_memory: int | None = None,
        context: int | None = None,
    ) -> None: ...

class Offloaded:
    tables: int
    experts: int
    cached_experts: int
    resident_context: int
    matrices: int

class Fit:
    offloaded: Offloaded
    device: str
    free_bytes: int
    needed_bytes: int
    context: int
    longest_context: int

def fit(
    device: DeviceOptions,
    target: GgufFile | str | PathLike[str],
    drafter: GgufFile | str | PathLike[str] | None,
) -> Fit: ...

MAX_LOGIT_ROWS: int

def cuda_unavailable_reason() -> str: ...
def is_block_drafter(file: GgufFile | str | PathLike[str]) -> bool: ...
def has_mtp_head(file: GgufFile | str | PathLike[str]) -> bool: ...
def is_mtp_sidecar(file: GgufFile | str | PathLike[str]) -> bool: ...
def write_hidden_states(
    engine: Engine, texts: Sequence[Sequence[int]], depths: Sequence[int], address: int, count: int
) -> None: ...
def cpu_kernels() -> list[str]: ...
def default_threads() -> int: ...
def read_bandwidth(device: str, threads: int) -> float: ...

class DraftOptions:
    def __init__(
        self,
        window: int | None,
        causal: bool | None,
        embedding_scale: float | None,
        yarn_factor: float | None,
        yarn_context: int | None,
        pool: int | None,
        shortlist: bool | None,
    ) -> None: ...

class TokenMap:
    def __init__(self, to_drafter: Sequence[int], to_target: Sequence[int]) -> None: ...

class Engine:
    def __init__(
        self,
        target: GgufFile | str | PathLike[str],
        drafter: GgufFile | str | PathLike[str] | None,
        device: DeviceOptions,
        draft_options: DraftOptions,
        token_map: TokenMap | None,
        optional_drafter: bool,
    ) -> None: ...
    device: str
    is_gpu: bool
    passed_over: str
    vocabulary: int
    context: int
    max_drafts: int
    offloaded: Offloaded
    def spare_context(self) -> int: ...
    def expert_reads(self) -> tuple[int, int]: ...
    def state_parts(self, length: int) -> list[tuple[str, int, int, int, int]]: ...

class DraftSource(Enum):
    NONE = 0
    MODEL = 1
    NGRAM = 2
    FUNCTION = 3
    FORCED = 4

class Commit(Enum):
    DIRECT = 0
    REPLAY = 1

class Finish(Enum):
    RUNNING = 0
    STOP = 1
    LENGTH = 2
    NOT_FINITE = 3
    NO_TOKEN_ALLOWED = 4
    DEVICE_FAILED = 5

class Proposal:
    tokens: list[int]
    logits: NDArray[np.float32]
    confidence: list[float]

class Session:
    def __init__(
        self,
        engine: Engine,
        context: int | None,
        source: DraftSource,
        function: Callable[[list[int]], Sequence[int]] | None,
        draft_tokens: int | None,
        commit: Commit,
        lookup: bool,
    ) -> None: ...
    tokens: list[int]
    length: int
    computed: int
    context: int
    vocabulary: int
    target_cache_bytes: int
    draft_cache_bytes: int
    def check(self, ids: Sequence[int]) -> None: ...
    def append(self, ids: Sequence[int]) -> None: ...
    def rewind(self, length: int) -> None: ...
    def reset(self) -> None: ...
    def prefill(self) -> bool: ...
    def eval_into(self, ids: Sequence[int], out: NDArray[np.float32]) -> None: ...
    def step(self, ids: Sequence[int], deliver: bool) -> None: ...
    def propose(self, anchor: int) -> Proposal: ...
    def target_state(self) -> bytes: ...
    def draft_state(self) -> bytes: ...
    def copy_from(self, other: Session) -> None: ...
    def save_state(self, write: Callable[[memoryview], None]) -> None: ...
    def load_state(self, state: memoryview) -> None: ...

class Sampling:
    def __init__(
        self,
        temperature: float,
        top_k: int,
        top_p: float,
        min_p: float,
        repetition_penalty: float,
        seed: int,
        presence_penalty: float,
        frequency_penalty: float,
    ) -> None: ...

class GenerationStats:
    reused_tokens: int
    passes: int
    drafted: list[int]
    accepted: list[int]
    prefill_seconds: float
    decode_seconds: float
    draft_seconds: float
    verify_seconds: float
    lookup_passes: int

class LogprobsMode(Enum):
    RAW = 0  # the model's own
    PENALIZED = 1  # after the logit bias, penalties and mask
    SAMPLED = 2  # after the temperature and filters too, unless decoding is greedy

@type_check_only
class Constraint(Protocol):
    """One reply's place in a grammar. If a method raises, that reply ends with NO_TOKEN_ALLOWED."""

    def commit(self, tokens: list[int], /) -> Sequence[int]:
        """Called before each step, with the reply's new tokens. Returns those now forced."""
    def fill(self, drafts: list[int], masks: NDArray[np.int32], /) -> object:
        """Sets bit t % 32 of masks[i, t // 32] if token t may follow drafts[:i]."""

class GenerationOptions:
    def __init__(
        self,
        *,
        max_tokens: int,
        sampling: Sampling,
        end_tokens: Sequence[int] = ...,
        alternatives: int | None = None,
        trace: bool = False,
        scope: str = "",
        constraint: Constraint | None = None,
        logit_bias: dict[int, float] = ...,
        prediction: Sequence[int] = ...,
        prompt_alternatives: int | None = None,
        first_scored: int = 1,
        logprobs_mode: LogprobsMode = ...,
    ) -> None: ...

class Generation:
    def __init__(
        self, session: Session, prompt: Sequence[int], options: GenerationOptions
    ) -> None: ...
    prefilled: int
    finish: Finish
    failure: str
    stats: GenerationStats
    def advance(self, seconds: float) -> None: ...
    def take_tokens(self) -> list[int]: ...
    def take_score_arrays(self, entries: int) -> tuple[NDArray[np.int32], NDArray[np.float32]]: ...
    def take_scores(self) -> list[list[tuple[int, float]]]: ...
    def take_prompt_scores(self) -> list[list[tuple[int, float]]]: ...
    def trace(self) -> list[tuple[int, DraftSource, list[int], int, float, float]]: ...
    def stop(self, surplus: int) -> None: ...

class Scheduler:
    def __init__(
        self,
        engine: Engine,
        concurrency: int,
        cache_tokens: int | None,
        context: int | None,
        source: DraftSource,
        draft_tokens: int | None,
        lookup: bool,
        interactive: bool,
    ) -> None: ...
    context: int
    running: int
    cache_tokens: int
    cache_bytes: int
    cached_tokens: int
    cached_bytes: int
    prefilled_tokens: int
    preemptions: int
    def prefixes(self) -> list[tuple[str, list[int]]]: ...
    def save_prefix(
        self, scope: str, tokens: Sequence[int], write: Callable[[memoryview], None]
    ) -> None: ...
    def load_prefix(self, scope: str, tokens: Sequence[int], state: memoryview) -> bool: ...
    def submit(self, prompt: Sequence[int], options: GenerationOptions) -> Generation: ...
    def advance(self, seconds: float) -> list[Generation]: ...
