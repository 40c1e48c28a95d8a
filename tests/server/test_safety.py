"""Who may ask, the limits, and clients that go away."""

import asyncio
import concurrent.futures
import json
import logging
import os
import random
import signal
import subprocess
import sys
from unittest import mock

import openai
import pytest

from jax_infer import SamplingParams
from jax_infer.server import ServerOptions, create_app, service, serving
from tests.engine.fakes import assert_idle, fake_llm, held_after
from tests.server.support import USER, client_of, fetch, sent, until
from tests.support import ROOT, core_of

SOAK_CALLS = int(os.environ.get("JAX_INFER_SOAK_CALLS", "200"))
COMPLETIONS, ASKED = "/v1/completions", {"prompt": "a", "max_tokens": 200}


def test_the_key_guards_everything_but_health(fake):
    with client_of(fake, api_key="secret") as client:
        assert fetch(client, "/health")[0] == 200
        for path in ("/v1/models", "/metrics", "/tokenize", "/nothing", "/health/../metrics"):
            for key in ("", "Bearer ", "Bearer secre", "Basic secret", "Bearer é"):
                assert fetch(client, path, Authorization=key)[0] == 401
        assert (
            fetch(client, "/metrics", Authorization="bearer secret", Host="any.example")[0] == 200
        )
        assert client.completions.create(model="default", prompt="a").choices


def test_a_web_page_cannot_use_it(fake):
    with client_of(fake, allowed_hosts=["Trainer"]) as client:
        for host in ("localhost:1", "127.0.0.1", "[::1]:80", "trainer:8000"):
            assert fetch(client, "/v1/models", Host=host)[0] == 200
        for host in ("page.example", "localhost.example", "127.0.0.1.example", "[", ""):
            assert fetch(client, "/v1/models", Host=host)[0] == 403
        for origin in ("https://page.example", "http://localhost", "null"):
            assert fetch(client, COMPLETIONS, ASKED, Origin=origin)[0] == 403


@pytest.mark.parametrize(("allow_remote", "status"), [(False, 403), (True, 200)])
def test_the_app_answers_other_machines_only_if_allowed(fake, allow_remote, status):
    app, heard, inbox = (
        create_app(fake, ServerOptions(allow_remote=allow_remote)),
        [],
        asyncio.Queue(),
    )
    scope = {"type": "http", "method": "GET", "path": "/v1/models", "query_string": b""}
    scope |= {"client": ("192.0.2.1", 1), "headers": [(b"host", b"localhost")]}
    inbox.put_nowait({"type": "http.request"})
    asyncio.run(app(scope, inbox.get, mock.AsyncMock(side_effect=heard.append)))
    assert heard[0]["status"] == status


def test_it_does_not_listen_beyond_loopback_unasked(fake):
    with pytest.raises(ValueError, match="give an API key"), serving(fake, host="0.0.0.0"):
        pass
    with pytest.raises(ValueError, match="not empty"):
        ServerOptions(api_key="")


def test_a_large_body_is_refused_whether_or_not_it_says_its_length(fake):
    with client_of(fake, max_body_bytes=99) as client:
        assert fetch(client, COMPLETIONS, b"", **{"Content-Length": "9" * 12})[0] == 413
        assert fetch(client, COMPLETIONS, iter([b" " * 50] * 2))[0] == 413
        assert fetch(client, COMPLETIONS, json.dumps(ASKED).ljust(99))[0] == 200


def test_a_full_queue_gives_429_until_there_is_room(fake):
    with client_of(fake, max_queued=3) as client:
        with held_after(fake, 0) as reached, sent(client, COMPLETIONS, ASKED | {"n": 2}):
            reached.wait()
            assert fetch(client, COMPLETIONS, ASKED | {"n": 2})[0] == 429
            assert fetch(client, COMPLETIONS, ASKED | {"n": 4})[0] == 400
        until(lambda: fetch(client, COMPLETIONS, ASKED | {"n": 3})[0] == 200)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("steps", [0, 5])
def test_a_client_that_goes_away_frees_its_request(client, fake, stream, steps):
    before = fake.stats.steps
    with held_after(fake, steps) as reached:
        with sent(client, COMPLETIONS, ASKED | {"n": 6, "stream": stream}):
            reached.wait()
            assert fake.stats.waiting  # since there are only four rows
        until(lambda: not fake.stats.running + fake.stats.waiting)
    assert_idle(fake)
    assert fake.stats.steps <= before + steps + 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_failed_step_is_an_error_for_the_client_and_logs_no_prompt(client, fake, stream, caplog):
    caplog.set_level(logging.DEBUG, "jax_infer")
    prompt, failure = "private".upper(), mock.Mock(side_effect=ValueError("inner detail"))
    asked = {"model": "default", "prompt": prompt, "stream": stream}
    with (
        mock.patch.object(core_of(fake)._runner, "before_launch", failure),
        pytest.raises(openai.APIError, match="the server's log says why"),
    ):
        list(client.completions.create(**asked))
    assert "inner detail" in caplog.text
    assert prompt not in caplog.text
    assert list(client.completions.create(**asked))


def test_a_stream_pauses_for_each_other_beyond_32_that_is_paused(fake):
    own = service.Service(fake, ServerOptions())

    async def pauses(*shares):
        """In ms, of streams that begin to pause in turn, and whose clients then go away."""
        asked = []

        async def without_end(seconds):
            asked.append(1e3 * seconds)
            await asyncio.Event().wait()

        with mock.patch.object(asyncio, "sleep", without_end):
            tasks = [asyncio.create_task(own._pause(share)) for share in shares]
            asyncio.get_running_loop().call_soon(lambda: [task.cancel() for task in tasks])
            await asyncio.wait(tasks)
        return asked

    assert asyncio.run(pauses(*[1] * 35)) == pytest.approx([0] * 33 + [0.5, 1])
    # Those no longer count, and one of two choices takes half of its stream's pause.
    assert asyncio.run(pauses(*[1] * 33, 0.5))[-1] == pytest.approx(0.25)


def test_many_clients_of_which_a_fifth_misbehave(tokenizer_folder):
    llm = fake_llm(tokenizer=tokenizer_folder, max_num_seqs=64)

    def is_as_alone(seed):
        rng = random.Random(seed)
        messages = [{"role": "user", "content": "xy"[seed % 2] * rng.randrange(100)}]
        settings = {"seed": seed, "max_tokens": rng.randrange(1, 6)}
        asked = {"messages": messages, "stream": rng.random() < 0.5} | settings
        if seed % 10 == 0:
            return fetch(client, "/v1/chat/completions", asked | {"top_p": 7})[0] == 400
        if seed % 10 == 1:
            with sent(client, "/v1/chat/completions", asked | {"max_tokens": 150}):
                return True
        text = fetch(client, "/v1/chat/completions", asked)[1]
        if asked["stream"]:
            chunks = [json.loads(event[6:]) for event in text.split("\n\n")[:-2]]
            answer = "".join(c["choices"][0]["delta"].get("content", "") for c in chunks)
        else:
            answer = json.loads(text)["choices"][0]["message"]["content"]
        return answer == llm.chat(messages, SamplingParams(**settings))[0].outputs[0].text

    with client_of(llm) as client, concurrent.futures.ThreadPoolExecutor(200) as pool:
        assert all(pool.map(is_as_alone, range(SOAK_CALLS)))
    assert_idle(llm)


SERVER = """
import sys, time
from jax_infer.cli import command
from jax_infer.engine import replicas
from tests.engine.fakes import FakeRunner

class Slow(FakeRunner):
    def read(self, launched):
        time.sleep(0.01)
        return super().read(launched)

replicas.ModelRunner = Slow
sys.exit(command())
"""


@pytest.mark.slow
def test_the_command_finishes_a_stream_after_sigterm(with_tokenizer):
    command = [sys.executable, "-c", SERVER, "serve", with_tokenizer, "--port=0"]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("serving")).split()[-1]
            with openai.OpenAI(base_url=url, api_key="none") as client:
                asked = {"model": str(with_tokenizer), "messages": USER, "max_tokens": 100}
                stream = client.chat.completions.create(stream=True, **asked)
                next(stream)
                server.send_signal(signal.SIGTERM)
                assert len("".join(chunk.choices[0].delta.content for chunk in stream)) == 100
            assert server.wait(60) == -signal.SIGTERM
            assert not server.stderr.read()
        finally:
            server.kill()
