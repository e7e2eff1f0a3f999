"""Has Claude Code, Codex and opencode each edit a file through the server, with a scripted model.

    npm install --prefix ~/agents @anthropic-ai/claude-code @openai/codex opencode-ai
    PYTHONPATH=tests python tests/tools/agents.py ~/agents [claude] [codex] [opencode]

It runs on Linux x86-64, in a network namespace of its own that has only loopback. Each agent gets
an empty home and environment, and the settings that docs/agents.md gives.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import draftline
from draftline.tools.formats import FALLBACK
from support import models
from support.scripts import scripted_chats
from support.servers import hosted

CONTEXT, KEY = 1 << 17, "sesame"
TASK, BEFORE, AFTER = "Fix the typo in hello.py.", 'print("helo")\n', 'print("hello")\n'


def claude(modules, url, home, file):
    environment = {
        "ANTHROPIC_BASE_URL": url.removesuffix("/v1"),
        "ANTHROPIC_AUTH_TOKEN": KEY,
        "ANTHROPIC_MODEL": "local",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    program = modules / "@anthropic-ai/claude-code-linux-x64/claude"
    calls = [
        ("Read", {"file_path": str(file)}),
        ("Edit", {"file_path": str(file), "old_string": "helo", "new_string": "hello"}),
    ]
    return [program, "--permission-mode", "acceptEdits", "-p", TASK], environment, calls


def codex(modules, url, home, file):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(f"""
        model = "local"
        model_provider = "draftline"
        model_context_window = {CONTEXT}
        [model_providers.draftline]
        name = "draftline"
        base_url = "{url}"
        wire_api = "responses"
        env_key = "DRAFTLINE_API_KEY"
    """)
    patch = f"*** Begin Patch\n*** Update File: {file.name}\n@@\n-{BEFORE}+{AFTER}*** End Patch"
    calls = [("exec_command", {"cmd": f"apply_patch <<'EOF'\n{patch}\nEOF"})]
    command = [modules / ".bin/codex", "exec", "--skip-git-repo-check", "-s", "workspace-write"]
    return [*command, TASK], {"DRAFTLINE_API_KEY": KEY}, calls


def opencode(modules, url, home, file):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": url, "apiKey": KEY},
        "models": {"local": {"limit": {"context": CONTEXT, "output": 8192}}},
    }
    settings = {"model": "draftline/local", "provider": {"draftline": provider}}
    file.with_name("opencode.json").write_text(json.dumps(settings))
    calls = [
        ("read", {"filePath": str(file)}),
        ("edit", {"filePath": str(file), "oldString": "helo", "newString": "hello"}),
    ]
    return [modules / "opencode-linux-x64/bin/opencode", "run", TASK], {}, calls


AGENTS = {agent.__name__: agent for agent in (claude, codex, opencode)}


def try_agent(name, modules, model, home):
    (project := home / "project").mkdir(parents=True)
    (file := project / "hello.py").write_text(BEFORE)

    def answer(messages, options):
        step = sum(message["role"] == "tool" for message in messages)
        if not options.tools or step == len(calls):  # with no tools, it asks for a title
            return "Fixed."
        return f"<think>Step {step}.</think>{FALLBACK.write([calls[step]])}"

    with scripted_chats(answer), hosted(model, api_key=KEY) as server:
        command, environment, calls = AGENTS[name](modules, server.url, home, file)
        environment |= {"HOME": str(home), "PATH": os.environ["PATH"], "PWD": str(project)}
        result = subprocess.run(
            command,
            cwd=project,
            env=environment,
            input="",
            capture_output=True,
            text=True,
            timeout=300,
        )
        metrics = server.metrics({"Authorization": f"Bearer {KEY}"})
    statuses = {key: value for key, value in metrics.items() if key.startswith("responses")}
    edited = file.read_text() == AFTER and "Fixed." in result.stdout and result.returncode == 0
    tokens = "{reused_tokens_total:.0f} of {prompt_tokens_total:.0f}".format(**metrics)
    print(f"{name}: {'edited' if edited else 'FAILED'}; {statuses}; {tokens} prompt tokens reused")
    if not edited:
        print(result.stdout, result.stderr)
    return edited and list(statuses) == ['responses_total{status="200"}']


def main(prefix, *names):
    if socket.if_nameindex() != [(1, "lo")]:
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", *sys.orig_argv])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    modules = Path(prefix).resolve() / "node_modules"
    with tempfile.TemporaryDirectory() as folder:
        path = models.write_reciter(Path(folder, "m.gguf"), [1], {"llama.context_length": CONTEXT})
        with draftline.Model(path, threads=1) as model:
            results = [try_agent(n, modules, model, Path(folder, n)) for n in names or AGENTS]
    return not all(results)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
