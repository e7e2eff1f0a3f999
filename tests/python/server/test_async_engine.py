"""`model.serve()`: the server's batching for asyncio programs."""

import asyncio
import subprocess
import sys
import threading
from contextlib import aclosing

import pytest

import draftline
from support.servers import HELLO

HOT = {"temperature": 6.0, "max_tokens": 30}
ENDLESS = {"max_tokens": 2000, "ignore_eos": True}


def test_concurrent_calls_get_their_plain_replies(load, tiny):
    model = load(tiny(), tiny("dflash"))
    plain = model.session(draft=False)

    async def streamed(engine):
        return [chunk async for chunk in engine.stream(HELLO, seed=9, stop="e", **HOT)]

    async def main():
        async with model.serve(concurrency=4) as engine:
            chats = [engine.chat(HELLO, seed=seed, **HOT) for seed in range(6)]
            return await asyncio.gather(
                streamed(engine), engine.generate("a", max_tokens=5), *chats
            )

    chunks, text, *chats = asyncio.run(main())
    expected = plain.chat(HELLO, seed=9, stop="e", **HOT)
    assert "".join(chunk.text for chunk in chunks) == chunks[-1].reply.text == expected.text
    assert text.tokens == plain.generate("a", max_tokens=5).tokens
    assert [reply.tokens for reply in chats] == [
        plain.chat(HELLO, seed=seed, **HOT).tokens for seed in range(6)
    ]
    assert "draftline-worker" not in [thread.name for thread in threading.enumerate()]


def test_a_refusal_or_a_cancellation_leaves_the_engine_working(load, tiny):
    async def main():
        async with load(tiny()).serve(concurrency=1) as engine:
            with pytest.raises(draftline.ContextError):
                await engine.generate([1] * 5000)
            with pytest.raises(TypeError, match="did you mean 'temperature'"):
                await engine.chat(HELLO, temprature=1)
            async with aclosing(engine.stream([1], **ENDLESS)) as stream:
                await anext(stream)
            assert len((await engine.generate([1], max_tokens=3, ignore_eos=True)).tokens) == 3
            assert (engine.counters.cancelled, engine.counters.waiting) == (1, 0)

    asyncio.run(main())


def test_prefixes_are_reused_within_a_scope(load, tiny):
    async def main():
        async with load(tiny()).serve() as engine:
            ask = engine.generate
            return [await ask([7] * 70, max_tokens=1, cache_scope=scope) for scope in "aba"]

    assert [reply.stats.reused_tokens for reply in asyncio.run(main())] == [0, 0, 69]


def test_closing_fails_the_calls_that_are_left_and_later_ones(load, tiny):
    async def main():
        async with load(tiny()).serve() as engine:
            stream = engine.stream([1], **ENDLESS)
            await anext(stream)
        with pytest.raises(draftline.StateError, match="closed"):
            [chunk async for chunk in stream]
        with pytest.raises(draftline.StateError, match="closed"):
            await engine.generate([1])

    asyncio.run(main())


def test_it_needs_none_of_the_servers_packages(tiny):
    program = f"""
import asyncio, sys
sys.modules.update(dict.fromkeys(["fastapi", "starlette", "pydantic", "prometheus_client"]))
import draftline
async def main():
    async with draftline.Model({str(tiny())!r}, threads=1).serve() as engine:
        print(len((await engine.generate([1], max_tokens=2, ignore_eos=True)).tokens))
asyncio.run(main())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "2\n"
