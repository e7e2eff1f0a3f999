"""`--cache-dir` keeps prefixes across restarts, apart by client and within its limit."""

import stat

import pytest

import draftline
from support import models
from support.servers import TEXT, Server, hosted, wait_until

pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")

OPTIONS = {"max_tokens": 8, "temperature": 6.0, "seed": 1, "ignore_eos": True}


def ask(server, seed=0, length=200, **fields):
    """The reused tokens, and the text."""
    response = server.post(
        TEXT, {"prompt": models.random_ids(length, seed=seed)} | OPTIONS | fields
    )
    return response["usage"]["prompt_tokens_details"]["cached_tokens"], response["choices"][0][
        "text"
    ]


@pytest.mark.parametrize("architecture", ["qwen3", "qwen35", "gemma4"])
def test_a_restarted_server_reuses_only_the_clients_own_prefix(load, tiny, tmp_path, architecture):
    model, folder = load(tiny(architecture)), tmp_path / "prefixes"
    tokens = models.random_ids(200)
    tokens += [*model.session().generate(tokens, **OPTIONS).tokens, 5, 6]
    expected = model.session().generate(tokens, **OPTIONS).text
    with hosted(model, cache_dir=folder) as server:
        ask(server, user="a")
        ask(server, seed=1, cache_prompt=False)
    (file,) = folder.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, file)] == [0o700, 0o600]
    with hosted(model, cache_dir=folder) as server:
        assert ask(server, prompt=tokens, user="b") == (0, expected)
        reused, text = ask(server, prompt=tokens, user="a")
    assert reused >= 199 and text == expected  # the checkpoint at the prompt's end, or later
    assert len(list(folder.iterdir())) == 2 and not file.exists()  # the later turn replaced it


def test_the_least_recently_used_files_go_and_no_others(load, tiny, tmp_path):
    model = load(tiny())
    with hosted(model, cache_dir=tmp_path) as server:
        ask(server)
    (size,) = (path.stat().st_size for path in tmp_path.iterdir())
    (notes := tmp_path / "notes.session").write_bytes(bytes(10 * size))
    with hosted(model, cache_dir=tmp_path, cache_dir_bytes=size * 5 // 2) as server:
        for seed, length in ((1, 200), (2, 200), (3, 200), (4, 1500)):  # the last never fits
            ask(server, seed, length)
    assert notes.exists() and len(list(tmp_path.iterdir())) == 3
    with hosted(model, cache_dir=tmp_path) as server:
        assert [ask(server, seed)[0] > 100 for seed in range(5)] == [
            False,
            False,
            True,
            True,
            False,
        ]


def test_a_damaged_file_a_full_disk_and_another_model_cost_no_request(
    load, tiny, tmp_path, caplog, monkeypatch
):
    model = load(tiny())
    with hosted(model, cache_dir=tmp_path) as server:
        first = ask(server)
    (file,) = tmp_path.iterdir()
    with hosted(load(tiny("llama")), cache_dir=tmp_path) as server:
        assert ask(server)[0] == 0
    assert file.exists() and not caplog.messages

    def full(*_):
        raise OSError("No space left on device")

    file.write_bytes(file.read_bytes()[:-100])
    monkeypatch.setattr(draftline.Batch, "save_prefix", full)
    with hosted(model, cache_dir=tmp_path) as server:
        assert ask(server) == first
    skipped, unsaved = caplog.messages
    assert file.name in skipped and "No space left" in unsaved


def test_a_failed_step_costs_no_saved_prefix(load, tiny, tmp_path, monkeypatch):
    def fail(*_):
        raise MemoryError

    model = load(tiny())
    with hosted(model, cache_dir=tmp_path) as server:
        ask(server)
    with hosted(model, cache_dir=tmp_path) as server:
        with monkeypatch.context() as patch:
            patch.setattr(draftline.Batch, "advance", fail)
            assert server.ask(TEXT, {"prompt": "a"})[0] == 500
        assert ask(server)[0] == 199


def test_an_idle_server_saves_so_that_a_crash_loses_nothing(load, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("draftline.async_engine.IDLE_SECONDS_BEFORE_SAVING", 0.01)
    with hosted(load(tiny()), cache_dir=tmp_path) as server:
        ask(server)
        wait_until(lambda: any(tmp_path.glob("fp_*.session")))


def test_the_command_saves_on_sigterm_with_a_drafter(placement, tiny, tmp_path):
    results = []
    for _ in range(2):
        with Server(placement, tiny(), "-d", tiny("dflash"), "--cache-dir", tmp_path) as server:
            results.append(ask(server))
    assert results[1] == (199, results[0][1])
