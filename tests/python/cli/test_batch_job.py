"""`draftline batch`: its replies, bad records, output formats and resuming."""

import fcntl
import json
import random
import socket
import subprocess
import sys
import time
import tracemalloc

import pytest

from draftline.job import worker
from draftline.task import derive_seed
from support import models

SAMPLED = ("--temperature=1.5", "-n12")


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture
def prompts(tmp_path):
    """Writes records, or lines as they are."""

    def prompts(*records):
        lines = (record if type(record) is str else json.dumps(record) for record in records)
        (path := tmp_path / "prompts.jsonl").write_text("\n".join(lines) + "\n")
        return path

    return prompts


@pytest.fixture
def output(tmp_path):
    return tmp_path / "replies.jsonl"


@pytest.fixture
def batch(cli, tiny, output):
    """Returns the status, the output's lines and stderr."""

    def batch(source, *arguments, model=None):
        status, _, err = cli("batch", model or tiny(), source, "-o", output, *arguments)
        return status, [json.loads(line) for line in output.read_text().splitlines()], err

    return batch


def test_each_reply_is_the_one_that_its_seed_gives_alone(batch, prompts, load, tiny):
    records = [{"prompt": "a", "answer": 4}, {"prompt": "a"}, {"messages": user("b"), "n": 1}]
    records.append({"instruction": "c", "system": "Own.", "max_tokens": 3, "seed": 7, "n": 1})
    options = (*SAMPLED, "--samples=2", "--logprobs=1", "--system=All.", "-d", tiny("dflash"))
    status, lines, err = batch(prompts(*records), *options)
    assert status == 0 and "[4 of 4 records, " in err
    assert [(line["index"], line["record"]) for line in lines] == list(enumerate(records))
    replies = [reply for line in lines for reply in line["replies"]]
    assert len({reply["seed"] for reply in replies}) == 6 and replies[-1]["seed"] == 7

    model = load(tiny())
    asked = [("All.", text, 12) for text in "aaaab"] + [("Own.", "c", 3)]
    for reply, (system, text, limit) in zip(replies, asked, strict=True):
        messages = [{"role": "system", "content": system}, *user(text)]
        alone = model.session().chat(
            messages, temperature=1.5, max_tokens=limit, seed=reply["seed"], logprobs=1
        )
        assert (reply["tokens"], reply["content"]) == (alone.tokens, alone.content)
        assert reply["logprobs"] == [entry.logprob for entry in alone.logprobs]
    assert {line["fingerprint"] for line in lines} == {model.fingerprint}


def test_a_bad_record_gets_an_error_line_and_the_job_goes_on(batch, prompts):
    bad = {
        '{"prompt": "cut': "not JSON",
        '{"question": "a"}': 'needs a "prompt"',
        '{"prompt": "a", "top_p": 2}': "top_p must be",
        '{"prompt": "a", "max_tokens": "3"}': "max_tokens must be an integer",
        '{"prompt": "a", "n": 1000000}': "n must be at most",
        '{"prompt": "a", "regex": "("}': "regex",
        '{"prompt": "\\ud800"}': "surrogate",
        json.dumps({"prompt": "x" * 100}): "context",
    }
    status, lines, err = batch(prompts(*bad, {"prompt": "a"}), "-n2", "--context=64")
    assert status == 0 and "8 with an error" in err and lines.pop()["error"] is None
    assert "the first error is at line 1: not JSON" in err
    for number, (line, cause) in enumerate(zip(lines, bad.values(), strict=True), start=1):
        assert line["error"].startswith(f"line {number}: ") and cause in line["error"]


def test_a_bad_option_of_the_command_is_refused_before_any_line(batch, prompts):
    status, lines, err = batch(prompts({"prompt": "a"}), "--top-p=2")
    assert (status, lines) == (1, []) and "top_p must be" in err


def test_raw_prompts_and_constraints(cli, tiny, prompts):
    records = [{"prompt": [5, 6]}, {"prompt": "a", "regex": "[0-9]{3}"}, {"messages": user("a")}]
    out = cli("batch", tiny(), prompts(*records), "--raw", "--choices", "yes", "no")[1]
    chosen, matched, refused = map(json.loads, out.splitlines())
    assert chosen["replies"][0]["content"] in ("yes", "no")
    assert chosen["replies"][0]["prompt_tokens"] == 2
    assert matched["replies"][0]["content"].isdigit() and "--raw" in refused["error"]


def test_a_record_may_have_the_fields_of_a_request(batch, prompts):
    named = {"name": "n", "schema": {"enum": [7]}}
    records = [{"json_schema": named}, {"max_completion_tokens": 1, "seed": -1}]
    records.append({"response_format": {"type": "json_schema", "json_schema": named}})
    records += [{"url": "/page", "body": "Text", "score": float("nan")}] * 2
    source = prompts(*(record | {"prompt": "a"} for record in records))
    _, lines, err = batch(source, "--no-think", *SAMPLED)
    first, short, third, *_ = (line["replies"][0] for line in lines)
    assert first["content"] == third["content"] == "7"
    assert (len(short["tokens"]), short["seed"]) == (1, derive_seed(0, 2))
    assert lines[3]["record"]["score"] is None
    assert 'line 4: the model does not get "body", "score", "url"' in err and "line 5" not in err


def test_stdin_may_be_a_socket_as_it_is_under_node(tiny, flags):
    ours, theirs = socket.socketpair()
    with ours:
        ours.sendall(b'{"prompt": "a"}')
    command = [sys.executable, "-m", "draftline", "batch", "-", "-m", tiny(), "-n1", *flags]
    with theirs:
        assert json.loads(subprocess.check_output(command, stdin=theirs))["error"] is None


def test_a_bodys_fields_replace_the_commands_options_under_any_name(batch, prompts):
    bodies = [{"max_completion_tokens": 5, "structured_outputs": {"regex": "Q{9}"}}]
    bodies.append({"logprobs": False, "response_format": {"type": "json_object"}})
    records = [record | {"body": {"messages": user("a")}} for record in openai_records(2)]
    for record, body in zip(records, bodies, strict=True):
        record["body"] |= body
    records.append({"custom_id": "t", "url": "/v1/completions", "body": {"prompt": "a"}})
    options = ("-n2", "--no-think", "--logprobs=1", "--logit-bias=9=-inf", "--choices", "a", "b")
    _, lines, _ = batch(prompts(*records), *options)
    assert [line["error"] for line in lines] == [None] * 3
    long, plain, text = (line["response"]["body"]["choices"][0] for line in lines)
    assert long["message"]["content"] == "Q" * 5 and text["text"] in ("a", "b")
    assert plain["message"]["content"].startswith("{") and plain["logprobs"] is None


def openai_records(count):
    bodies = [{"model": "any", "messages": user("a" * (n % 5 + 1)), "n": 2} for n in range(count)]
    line = {"method": "POST", "url": "/v1/chat/completions"}
    return [line | {"custom_id": f"r{n}", "body": body} for n, body in enumerate(bodies)]


def test_openais_format(batch, prompts, load, tiny):
    from openai.types import Completion
    from openai.types.chat import ChatCompletion

    text = {"prompt": "a", "max_tokens": 4, "temperature": 0}
    others = [{"custom_id": url, "url": url, "body": text} for url in ("/v1/completions", "/v1/x")]
    wrong = {"custom_id": "w", "url": "/v1/completions", "body": text | {"top_p": 2}}
    _, (chat, plain, *refused), _ = batch(prompts(*openai_records(1), *others, wrong), "-n5")
    assert (chat["custom_id"], chat["error"], chat["response"]["status_code"]) == ("r0", None, 200)
    body = ChatCompletion.model_validate(chat["response"]["body"])
    assert len(body.choices) == 2 and body.usage.completion_tokens == 10
    alone = load(tiny()).session().generate("a", max_tokens=4)
    assert Completion.model_validate(plain["response"]["body"]).choices[0].text == alone.text
    assert [(line["custom_id"], line["response"]) for line in refused] == [
        ("/v1/x", None),
        ("w", None),
    ]
    assert refused[1]["error"]["message"].startswith("line 4: top_p")


def test_the_commands_options_reach_openais_records(batch, prompts):
    options = ("--logprobs=2", "--no-think", "--sampling=model", "--choices", "yes", "no")
    _, (line,), _ = batch(prompts(*openai_records(1)), *options)
    for choice in line["response"]["body"]["choices"]:
        assert choice["message"]["content"] in ("yes", "no")
        assert choice["logprobs"]["content"][0]["top_logprobs"]


def test_it_resumes_from_any_byte_with_any_drafter_and_concurrency(batch, prompts, output, tiny):
    source = prompts({"prompt": "é"}, "broken", *openai_records(3), {"prompt": "b", "n": 3})
    assert "1 with an error" in batch(source, *SAMPLED, "--logprobs=2")[2]
    whole, chance = output.read_bytes(), random.Random(0)
    line = whole.index(b"\n")
    for cut in (3, line, line + 1, len(whole), *chance.sample(range(len(whole)), 4)):
        output.write_bytes(whole[:cut] + bytes(cut % 2 * 9 * (cut < len(whole))))
        ways = ("-d", chance.choice([tiny("dflash"), "none"]), f"--concurrency={cut % 4 + 1}")
        assert batch(source, *SAMPLED, "--logprobs=2", *ways)[0] == 0
        assert output.read_bytes() == whole


def test_a_job_that_is_killed_again_and_again_writes_the_same_file(
    batch, prompts, output, tiny, flags
):
    source = prompts(*({"prompt": f"say {n}", "max_tokens": n % 9 + 1} for n in range(60)))
    batch(source, "--temperature=1")
    whole, chance, sizes = output.read_bytes(), random.Random(1), [0]
    output.write_bytes(b"")
    command = [sys.executable, "-m", "draftline", "batch", source, "-o", output, "-m", tiny()]
    for _ in range(2):
        with subprocess.Popen([*command, *flags, "--temperature=1", "--concurrency=2"]) as job:
            goal = sizes[-1] + chance.randrange(1, len(whole) // 8)
            while job.poll() is None and output.stat().st_size < goal:
                time.sleep(0.001)
            job.kill()
        sizes.append(output.stat().st_size)
    assert 0 < sizes[1] < len(whole)
    assert "from an earlier run" in batch(source, "--temperature=1")[2]
    assert output.read_bytes() == whole


def test_it_never_adds_to_another_jobs_file_or_cuts_one(cli, batch, prompts, output, tiny):
    source = prompts({"prompt": "a"}, {"prompt": "b"})
    _, lines, _ = batch(source, "-n2")
    shorter = ["-n2", "--cache-tokens=128"]  # which also limits the context
    for arguments, model in ((["-n3"], None), (shorter, None), (["-n2"], tiny("qwen3", "Q4_0"))):
        status, kept, err = batch(source, *arguments, model=model)
        assert (status, kept) == (1, lines) and "its line 1 is of another model, options" in err
    assert "its line 2 is of another" in batch(prompts({"prompt": "a"}, {"prompt": "c"}), "-n2")[2]
    source = prompts({"prompt": "a"}, {"prompt": "b"}, {"prompt": "added"})
    with output.open() as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        assert "another job is writing" in batch(source, "-n2")[2]
    assert batch(source, "-n2")[1][:-1] == lines
    for notes in (b"my notes", b"\0\0binary\n", b"\0" * 99 + b"data"):
        output.write_bytes(notes)
        assert cli("batch", tiny(), source, "-o", output)[0] == 1 and output.read_bytes() == notes


def test_a_private_prompt_file_gives_a_private_output(batch, prompts, output):
    (source := prompts({"prompt": "a"})).chmod(0o600)
    batch(source, "-n1")
    assert output.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("suffix", [".jsonl", ".json"])
def test_memory_does_not_grow_with_the_file(cli, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(worker, "_LINES_AHEAD", 4)
    model = models.write_reciter(tmp_path / "m.gguf", [models.EOS])

    def peak(count):
        records = [json.dumps({"prompt": [1], "notes": "x" * 50000})] * count
        text = "\n".join(records) if suffix == ".jsonl" else f"[{','.join(records)}]"
        (source := tmp_path / f"{count}{suffix}").write_text(text)
        tracemalloc.start()
        try:
            options = ("-o", tmp_path / f"{count}.out", "--raw", "--concurrency=2")
            assert cli("batch", model, source, *options)[0] == 0  # writes
            assert cli("batch", model, source, *options)[0] == 0  # resumes
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    assert peak(120) - peak(20) < 1 << 20  # the larger file has 5 MB more
