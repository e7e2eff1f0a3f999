"""Times llama.cpp's forward passes, through the C interface that the llama_cpp package exposes."""

import ctypes
import logging
import os
import time
from pathlib import Path

import llama_cpp
import numpy as np

_BATCH = 512


class LlamaRunner:
    """Lives as long as its process, and so frees nothing. Times are in seconds."""

    def __init__(self, path: Path, context: int, threads: int, gpu: bool) -> None:
        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL + 1)
        llama_cpp.llama_backend_init()
        if gpu and not llama_cpp.llama_supports_gpu_offload():
            raise RuntimeError("was built without GPU support")
        loading = llama_cpp.llama_model_default_params()
        loading.n_gpu_layers = -1 if gpu else 0
        model = llama_cpp.llama_model_load_from_file(os.fsencode(path), loading)
        if not model:
            raise RuntimeError(f"cannot load {path.name}")
        running = llama_cpp.llama_context_default_params()
        running.n_ctx = context
        running.n_threads = running.n_threads_batch = threads
        running.op_offload = running.offload_kqv = gpu
        native = llama_cpp.llama_init_from_model(model, running)
        if not native:
            raise RuntimeError(f"cannot make a context of {context} tokens")
        self.version: str = llama_cpp.__version__
        self.system_info: str = llama_cpp.llama_print_system_info().decode()
        self._context = native
        self._recurrent = llama_cpp.llama_model_is_hybrid(model)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self._batch = llama_cpp.llama_batch_init(_BATCH, 0, 1)

    def prefill(self, ids: list[int]) -> float:
        starts = range(0, len(ids), _BATCH)
        return sum(self._pass(start, ids[start : start + _BATCH], False) for start in starts)

    def steps(self, position: int, ids: list[int], repeats: int) -> list[float]:
        """Times one pass several times, with every row's logits delivered to the host."""
        if not self._recurrent:
            return [self._pass(position, ids, True) for _ in range(repeats)]
        # Recurrent state cannot be rewound, so a copy of it is put back after each pass.
        size = llama_cpp.llama_state_seq_get_size(self._context, 0)
        state, seconds = (ctypes.c_uint8 * size)(), []
        llama_cpp.llama_state_seq_get_data(self._context, state, size, 0)
        for _ in range(repeats):
            seconds.append(self._pass(position, ids, True))
            if not llama_cpp.llama_state_seq_set_data(self._context, state, size, 0):
                raise RuntimeError("cannot restore this model's state")
        return seconds

    def decode(self, prompt: list[int], count: int) -> float:
        """The time for `count` greedy tokens, without the prefill and without Python's share."""
        self.prefill(prompt[:-1])
        token, seconds = prompt[-1], 0.0
        for position in range(len(prompt) - 1, len(prompt) - 1 + count):
            seconds += self._pass(position, [token], True)
            logits = llama_cpp.llama_get_logits(self._context)
            token = int(np.ctypeslib.as_array(logits, (self._vocabulary,)).argmax())
        return seconds

    def _pass(self, position: int, ids: list[int], logits: bool) -> float:
        memory = llama_cpp.llama_get_memory(self._context)
        assert memory is not None
        if not llama_cpp.llama_memory_seq_rm(memory, 0, position, -1):
            raise RuntimeError("cannot rewind this model's state")
        batch = self._batch
        batch.n_tokens = len(ids)
        for row, id in enumerate(ids):
            batch.token[row], batch.pos[row], batch.logits[row] = id, position + row, logits
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, 0
        start = time.perf_counter()
        status = llama_cpp.llama_decode(self._context, batch)
        llama_cpp.llama_synchronize(self._context)
        seconds = time.perf_counter() - start
        if status != 0:
            raise RuntimeError(f"failed to decode, with status {status}")
        return seconds
