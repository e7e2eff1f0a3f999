"""Gives every test here a mock hub, and empty caches of its own."""

import threading

import pytest
from huggingface_hub import constants, hf_api

from support import models
from support.hub import MockHub


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch, private_cache):
    with MockHub(tmp_path / "hub") as hub:
        threading.Thread(target=hub.serve_forever, args=(0.005,)).start()
        # The client has read its environment by now.
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "huggingface"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield hub
        hub.shutdown()


@pytest.fixture
def offline(monkeypatch):
    """Call it to set HF_HUB_OFFLINE."""
    return lambda on=True: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", on)


@pytest.fixture
def publish(hub, tiny):
    """Adds files to owner/gguf. Each is a model whose `general.name` is its path."""

    def publish(*files):
        for file in files:
            (path := hub.root / "owner/gguf" / file).parent.mkdir(parents=True, exist_ok=True)
            models.rewrite(tiny(), path, {"general.name": file})

    return publish
