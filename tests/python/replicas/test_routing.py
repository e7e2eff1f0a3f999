"""Which replica gets a request, and what each is given of a cluster. Neither needs Ray."""

import json

import pytest

from draftline import DeviceError
from draftline.replicas import routing
from draftline.replicas.cluster import check_alike, divide
from draftline.replicas.routing import Destination, choose, prefix_digests

SYSTEM = "You are a coding agent. " * 200


def chat(*turns, **fields):
    roles = ["user", "assistant"] * len(turns)
    messages = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
    return {"messages": [{"role": "system", "content": SYSTEM}, *messages], **fields}


def anthropic(*turns):
    """As Claude Code writes it: only the last message is a list, with a cache mark."""
    *_, last = messages = chat(*turns)["messages"][1:]
    last["content"] = [{"type": "text", "text": turns[-1], "cache_control": {"type": "ephemeral"}}]
    return {"messages": messages, "system": SYSTEM}


def responses(*turns):
    return {"instructions": SYSTEM, "input": chat(*turns)["messages"][1:]}


def text(*turns):
    return {"prompt": SYSTEM + "".join(turn * 100 for turn in turns)}


def token_ids(*turns):
    return {"prompt": list(text(*turns)["prompt"].encode())}


def send(replicas, body, credentials="", slots=288):
    """The index of the chosen replica, on which the request stays in progress."""
    digests = prefix_digests(json.dumps(body).encode(), credentials)
    index = choose(replicas, digests, slots)
    replicas[index].remember(digests)
    replicas[index].load += 1
    return index


def idle(count):
    return [Destination() for _ in range(count)]


@pytest.mark.parametrize("form", [chat, anthropic, responses, text, token_ids])
def test_conversations_under_one_system_prompt_spread_out_and_then_stay(form):
    replicas = idle(3)
    openings = [f"question {n}" for n in range(6)]
    homes = [send(replicas, form(opening)) for opening in openings]
    assert sorted(homes) == [0, 0, 1, 1, 2, 2]
    for opening, home in zip(openings, homes, strict=True):
        for replica in replicas:
            replica.load = 3 if replica is replicas[home] else 0
        assert send(replicas, form(opening, "answer", "go on")) == home
        replicas[home].load = 3
        assert send(replicas, form(opening, "answer", "an edited turn")) == home


def test_a_conversation_leaves_a_replica_that_is_far_busier_and_stays_at_the_new_one():
    replicas = idle(2)
    assert send(replicas, chat("a")) == 0
    replicas[0].load = 4
    assert send(replicas, chat("a", "b", "c")) == 1
    replicas[0].load = 0
    assert send(replicas, chat("a", "b", "c", "d", "e")) == 1


def test_a_conversation_leaves_a_full_replica_for_one_with_room():
    replicas = idle(2)
    turns = [chat(*"abcdefg"[:length]) for length in (1, 3, 5, 7)]
    assert [send(replicas, turn, slots=2) for turn in turns] == [0, 0, 1, 1]


def test_repeats_of_one_prompt_spread_out():
    replicas = idle(2)
    assert [send(replicas, chat("a")) for _ in range(4)] == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("fields", "credentials", "shares"),
    [({}, "", True), ({}, "another key", False), ({"cache_salt": "x"}, "", False)],
)
def test_among_idle_replicas_a_shared_opening_decides(fields, credentials, shares):
    replicas = idle(2)
    replicas[0].load = 1
    assert send(replicas, chat("a")) == 1
    replicas[0].load = replicas[1].load = 0
    assert (send(replicas, chat("b", **fields), credentials) == 1) == shares


def test_the_least_recently_sent_prefixes_are_forgotten(monkeypatch):
    monkeypatch.setattr(routing, "_REMEMBERED", 4)
    replica = Destination()
    replica.remember([1, 2, 3])
    replica.remember([1, 4, 5])
    assert replica.match([1, 2, 3]) == (False, 2) and replica.match([1, 4, 5, 6]) == (True, 3)


@pytest.mark.parametrize("body", [b"{", b"null", b"[1]", b"\xff", b"[" * 99999, b'{"prompt": 5}'])
def test_a_bad_body_is_left_to_the_replica(body):
    assert prefix_digests(body, "") == []


@pytest.mark.parametrize(
    ("cores", "replicas", "threads", "expected"),
    [
        ([16], 2, None, (8, 8)),
        ([16, 16], 3, None, (8, 8)),  # a replica cannot span nodes
        ([16], 2, 3, (3, 3)),
        ([16], 2, 12, (12, 8)),
        ([2], 3, None, (1, 0)),
    ],
)
def test_cores_are_shared_out_so_that_every_replica_can_be_placed(
    cores, replicas, threads, expected
):
    cluster = divide([{"CPU": count} for count in cores], replicas, "auto", threads)
    assert (cluster.threads, cluster.resources["num_cpus"]) == expected


def test_each_replica_gets_a_gpu_or_none_starts():
    nodes = [{"CPU": 8, "GPU": 1}, {"CPU": 8, "GPU": 2}]
    assert divide(nodes, 3, "auto", None).resources["num_gpus"] == 1
    assert "num_gpus" not in divide(nodes, 4, "cpu", None).resources
    with pytest.raises(DeviceError, match="4 replicas need as many GPUs, but there are 3"):
        divide(nodes, 4, "auto", None)


def test_replicas_whose_replies_would_differ_are_refused():
    check_alike(["a", "a"], ["on an H100"] * 2)
    with pytest.raises(DeviceError, match="replica 0 is on an H100 and replica 2 is on an A100"):
        check_alike(["a", "a", "b"], ["on an H100", "on an H100", "on an A100"])
