"""OpenAI's client against a server on loopback. The engine's own results are the oracle."""

import json

import openai
import pytest

from jax_infer import SamplingParams
from tests import byte_tokenizer
from tests.engine.fakes import fake_llm
from tests.server.support import USER, client_of, fetch, writing
from tests.support import edit_json, read_json
from tests.text.test_replies import F, G, hermes, llama

MODEL = {"model": "default"}
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def test_completions_are_the_engines_whole_and_streamed(client, fake):
    prompts, settings = ["one", "two two"], {"n": 2, "seed": 3, "max_tokens": 30, "stop": ["abc"]}
    outputs = [o for r in fake.generate(prompts, SamplingParams(**settings)) for o in r.outputs]
    expected = [(i, output.text, output.finish_reason) for i, output in enumerate(outputs)]
    assert {reason for *_, reason in expected} == {"stop", "length"}
    whole = client.completions.create(prompt=prompts, **MODEL, **settings)
    assert [(c.index, c.text, c.finish_reason) for c in whole.choices] == expected
    assert whole.usage.completion_tokens == sum(len(output.token_ids) for output in outputs)

    stream = client.completions.create(prompt=prompts, stream=True, echo=True, **MODEL, **settings)
    pieces = [choice for chunk in stream for choice in chunk.choices]
    for index, text, reason in expected:
        own = [piece for piece in pieces if piece.index == index]
        assert "".join(piece.text for piece in own) == prompts[index // 2] + text
        assert [piece.finish_reason for piece in own] == [None] * (len(own) - 1) + [reason]


def test_a_chat_is_the_engines_with_vllms_settings_and_token_ids(client, fake):
    own = {"allowed_token_ids": byte_tokenizer.ids("xyz")}
    system = {"role": "system", "content": "be"}
    (result,) = fake.chat([system, *USER], SamplingParams(seed=2**64 - 1, max_tokens=9, **own))
    asked = {"messages": [system | {"role": "developer"}, *USER], "seed": -1, "max_tokens": 9}
    asked |= MODEL | {
        "extra_body": own | {"return_token_ids": True, "user": "u", "audio": None, "echo": False}
    }
    whole = client.chat.completions.create(**asked)
    assert whole.prompt_token_ids == result.prompt_token_ids
    assert whole.choices[0].token_ids == result.outputs[0].token_ids
    assert whole.choices[0].message.content == result.outputs[0].text
    first, *rest = client.chat.completions.create(stream=True, **asked)
    assert (first.prompt_token_ids, first.choices[0].delta.role) == (
        whole.prompt_token_ids,
        "assistant",
    )
    assert [t for chunk in rest for t in chunk.choices[0].token_ids] == result.outputs[0].token_ids


@pytest.mark.parametrize("wanted", [True, False])
def test_usage_comes_in_one_last_chunk_if_it_is_wanted(client, wanted):
    asked = MODEL | {"n": 2, "max_tokens": 3, "stream": True}
    asked["stream_options"] = {"include_usage": wanted}
    for stream in (
        client.completions.create(prompt=[5] * 5, **asked),
        client.chat.completions.create(messages=USER, **asked),
    ):
        *others, last = stream
        assert all(chunk.choices and chunk.usage is None for chunk in others)
        counts = last.usage and [
            getattr(last.usage, f"{n}_tokens") for n in ("prompt", "completion", "total")
        ]
        assert (bool(last.choices), counts) == ((False, [5, 6, 11]) if wanted else (True, None))


def test_cached_tokens_are_counted_within_a_salt(client):
    def cached(salt):
        own = {"prompt": [9] * 70, "extra_body": {"cache_salt": salt}}
        return client.completions.create(**own, **MODEL).usage.prompt_tokens_details.cached_tokens

    assert [cached(salt) for salt in "aab"] == [0, 64, 0]


def test_the_limits_on_an_outputs_length(client):
    chat = client.chat.completions.create
    assert chat(messages=USER, max_completion_tokens=3, **MODEL).usage.completion_tokens == 3
    assert client.completions.create(prompt="a", **MODEL).usage.completion_tokens == 16
    with writing("x" * 200) as stop:
        (choice,) = chat(messages=USER, **MODEL, **stop).choices
    assert (choice.message.content, choice.finish_reason) == ("x" * 200, "stop")


def with_tools(folder, call):
    """An engine whose template writes a call so, and whose tokenizer knows reasoning."""
    byte_tokenizer.write(folder, eos_token="</s>")
    call = call.replace("NAME", "{{ c.function.name }}").replace(
        "ARGS", "{{ c.function.arguments }}"
    )
    template = (
        "{{ tools|length if tools }}{% for m in messages %}{{ m.role[0] }}{{ m.reasoning_content }}"
        "{{ m.content }}{% for c in m.tool_calls %}" + call + "{% endfor %}</s>{% endfor %}"
        "{% if add_generation_prompt %}a{% endif %}"
    )
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    added = read_json(folder / "tokenizer.json")["added_tokens"]
    added.append(added[0] | {"id": 260, "content": "</think>", "special": False})
    edit_json(folder / "tokenizer.json", added_tokens=added)
    return fake_llm(tokenizer=folder)


@pytest.mark.parametrize(("write", "between"), [(hermes, "\n"), (llama, "; ")])
def test_tool_calls_in_the_templates_format_with_the_reasoning_apart(tmp_path, write, between):
    calls = write(*F) + between + write(*G)
    with (
        client_of(with_tools(tmp_path, write("NAME", "ARGS "))) as client,
        writing(f"<think>Hm.</think>{calls}") as stop,
    ):
        asked = {"messages": USER, "tools": TOOLS} | MODEL | stop
        (whole,) = client.chat.completions.create(**asked).choices
        with client.chat.completions.stream(**asked) as stream:
            deltas = [e.chunk.choices[0].delta for e in stream if e.type == "chunk"]
            (streamed,) = stream.get_final_completion().choices
        for choice in (whole, streamed):
            message = choice.message
            assert [(c.function.name, c.function.arguments) for c in message.tool_calls] == [F, G]
            assert (choice.finish_reason, message.reasoning) == ("tool_calls", "Hm.")
            assert not message.content
        named = [(c.index, c.function.name) for delta in deltas for c in delta.tool_calls or ()]
        assert named == [(0, "f"), (1, "g")]

        (one,) = client.chat.completions.create(**asked, parallel_tool_calls=False).choices
        (none,) = client.chat.completions.create(**asked, tool_choice="none").choices
        assert len(one.message.tool_calls) == 1
        assert (none.message.content, none.finish_reason) == (calls, "stop")

        turn = {"messages": [*USER, one.message.model_dump(), {"role": "tool", "content": "7"}]}
        ids = json.loads(fetch(client, "/tokenize", turn)[1])["tokens"]
        text = json.loads(fetch(client, "/detokenize", {"tokens": ids})[1])["prompt"]
        assert text == f"uhi</s>aHm.{write('f', F[1] + ' ')}</s>t7</s>a"


def test_a_continued_answer_goes_on_reasoning(tmp_path):
    messages = [*USER, {"role": "assistant", "content": "<think>Let me see, it could well be"}]
    with client_of(with_tools(tmp_path, "")) as client, writing(" 4.</think>Four") as stop:
        more = stop["extra_body"] | {"continue_final_message": True}
        done = client.chat.completions.create(messages=messages, extra_body=more, **MODEL)
    assert (done.choices[0].message.reasoning, done.choices[0].message.content) == (" 4.", "Four")


def test_tools_are_refused_if_their_format_is_unknown(tmp_path):
    llm, asked = with_tools(tmp_path, "<tool_call><function=NAME>ARGS"), {"messages": USER} | MODEL
    with client_of(llm) as client, pytest.raises(openai.BadRequestError, match="tool_call_parser"):
        client.chat.completions.create(tools=TOOLS, **asked)
    with client_of(llm, tool_call_parser="hermes") as client, writing(hermes(*G)) as stop:
        assert (
            client.chat.completions.create(tools=TOOLS, **asked, **stop)
            .choices[0]
            .message.tool_calls
        )


@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        ({"response_format": {"type": "json_schema"}}, "response_format: the type"),
        ({"response_format": {"type": "structural_tag"}}, "response_format.type"),
        ({"response_format": {"type": "json_object"}, "structured_outputs": {}}, "give either"),
        ({"structured_outputs": {"json": {"uniqueItems": True}}}, "uniqueItems"),
        ({"structured_outputs": {"regexp": "a"}}, "did you mean 'regex'"),
        ({"chat_template": "{{ 1 }}"}, "chat_template: not supported"),
        ({"best_of": 2}, "best_of: not supported"),
        ({"tool_choice": "required"}, "tool_choice asks for"),
        ({"tool_choice": "any"}, "tool_choice: Input should be"),
        ({"temperature": "1"}, "temperature"),
        ({"temperature": -1}, "temperature must be"),
        ({"temperature": float("nan")}, "temperature"),
        ({"n": 257}, "n: "),
        ({"max_tokens": 0}, "max_tokens must be"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "logprobs"),
        ({"logit_bias": {"x": 1}}, "logit_bias"),
        ({"logit_bias": {"999999": 1}}, "logit_bias"),
        ({"stop": ["x"] * 65}, "stop: Input should be a text, or up to 64"),
        ({"echo": True}, "echo: not supported"),
        ({"messages": []}, "at least one message"),
        ({"messages": [{"role": "robot", "content": ""}]}, "messages.0.role"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "image input is not",
        ),
        ({"messages": [{"role": "user", "content": "a", "images": ["a"]}]}, "image input is not"),
        ({"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "part of content"),
        ({"messages": [{"role": "user", "content": "x" * 300}]}, "too long"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "Invalid JSON"),
        ({"chat_template_kwargs": {"a": json.loads("[" * 250 + "]" * 250)}}, "recursion limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_chat_gets_400_in_openais_shape(client, fields, fault, stream):
    status, text = fetch(
        client, "/v1/chat/completions", {"messages": USER, "stream": stream} | fields
    )
    error = json.loads(text)["error"]
    assert (status, list(error)) == (400, ["message", "type", "param", "code"])
    assert fault in error["message"]


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        *(
            ("/v1/completions", body, 400)
            for body in (b"", b"[]", b"\xff", b"{", {}, {"prompt": []})
        ),
        ("/v1/completions", {"prompt": [[1], [999]]}, 400),
        ("/v1/completions", {"prompt": "a", "model": "other"}, 404),
        ("/v1/completions", {"prompt": "a", "echo": True, "logprobs": 0, "stream": True}, 400),
        ("/v1/completions", None, 405),
        ("/tokenize", {"messages": USER, "chat_template_kwargs": {"chat_template": "{{1}}"}}, 400),
        ("/tokenize", {"messages": USER, "chat_template_kwargs": {"padding": True}}, 400),
        ("/tokenize", {}, 400),
        ("/tokenize", {"messages": USER, "add_special_tokens": True}, 400),
        ("/tokenize", {"prompt": "a", "tools": TOOLS}, 400),
        pytest.param("/tokenize", {"prompt": "a" * 2**22}, 413, id="long"),
        ("/detokenize", {"tokens": [-1]}, 400),
        ("/detokenize", {"tokens": [999]}, 400),
        ("/v1/models/other", None, 404),
        ("/docs", None, 404),
    ],
)
def test_other_bad_requests(client, fake, path, body, status):
    steps = fake.stats.steps
    actual, text = fetch(client, path, body)
    assert (actual, fake.stats.steps) == (status, steps)
    assert json.loads(text)["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_body_from_a_file_as_people_save_it(client, encoding):
    text = fetch(client, "/tokenize", '{\r\n"prompt": "é"}\r\n'.encode(encoding))[1]
    assert json.loads(text)["tokens"] == [1, *byte_tokenizer.ids("é")]


def test_models_tokens_and_metrics(fake):
    with client_of(fake, served_model_name="tiny") as client:
        assert [(m.id, m.max_model_len) for m in client.models.list()] == [("tiny", 256)]
        assert client.models.retrieve("tiny").id == "tiny"
        for asked, ids in (
            ({"prompt": "a"}, [1, 101]),
            ({"prompt": "a", "add_special_tokens": False}, [101]),
            ({"messages": USER}, fake.check(USER)),
        ):
            assert json.loads(fetch(client, "/tokenize", asked)[1])["tokens"] == ids
        plain = {"add_special_tokens": False}
        done = client.completions.create(model="tiny", prompt="a" * 255, n=2, extra_body=plain)
        lines = fetch(client, "/metrics")[1].splitlines()
    assert done.usage.prompt_tokens == 255
    assert 'jax_infer_outputs_total{finish_reason="length"} 2.0' in lines
    assert "jax_infer_time_to_first_token_seconds_count 2.0" in lines
    assert f"jax_infer_generated_tokens_total {fake.stats.generated_tokens:.1f}" in lines


class TestLogprobs:
    @pytest.fixture(scope="class")
    @staticmethod
    def real(cramped):
        with client_of(cramped) as client:
            yield client

    def test_top_k_1_with_5_logprobs_is_strict_json(self, real, cramped):
        asked = {"messages": USER, "top_k": 1, "max_tokens": 4, "logprobs": True, "top_logprobs": 5}
        text = fetch(real, "/v1/chat/completions", asked)[1]
        entries = json.loads(text, parse_constant=pytest.fail)["choices"][0]["logprobs"]["content"]
        (output,) = cramped.chat(USER, SamplingParams(top_k=1, max_tokens=4, logprobs=5))[0].outputs
        for entry, token, expected in zip(entries, output.token_ids, output.logprobs, strict=True):
            assert entry["bytes"] == [token - 4]
            assert entry["token"] == (chr(token - 4) if token < 132 else f"bytes:\\x{token - 4:x}")
            top = [other["logprob"] for other in entry["top_logprobs"]]
            assert top == pytest.approx([own.logprob for own in expected.values()], abs=1e-5)
            assert entry["logprob"] == top[0]
        asked["extra_body"] = {"top_k": asked.pop("top_k")}
        stream = list(real.chat.completions.create(stream=True, **asked, **MODEL))[1:]
        streamed = [entry.token for chunk in stream for entry in chunk.choices[0].logprobs.content]
        assert streamed == [entry["token"] for entry in entries]

    @pytest.mark.parametrize("new", [0, 2])
    def test_echo_scores_the_prompt(self, real, cramped, new):
        asked = {"prompt": byte_tokenizer.ids("aéc"), "echo": True, "logprobs": 1, "seed": 1}
        done = real.completions.create(max_tokens=new, **asked, **MODEL)
        (score,), scored = (
            cramped.score(asked["prompt"][:1], asked["prompt"][1:]),
            done.choices[0].logprobs,
        )
        assert scored.tokens[:4] == ["a", "bytes:\\xc3", "bytes:\\xa9", "c"]
        assert scored.text_offset[:4] == [0, 1, 1, 2]
        assert (scored.token_logprobs[0], scored.top_logprobs[0]) == (None, None)
        assert scored.token_logprobs[1:4] == pytest.approx(score.token_logprobs, abs=1e-5)
        assert (len(scored.token_logprobs), done.usage.completion_tokens) == (4 + new, new)
        assert done.choices[0].text[: 3 + 99 * (not new)] == "aéc"
