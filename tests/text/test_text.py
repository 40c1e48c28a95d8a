import types

import pytest

from jax_infer import LLM, SamplingParams
from jax_infer.checkpoint.files import Checkpoint
from jax_infer.text.chat import ChatTemplate
from jax_infer.text.tokenizer import Tokenizer
from tests.byte_tokenizer import BOS, EOS, ids
from tests.server.families import Family
from tests.support import TINY_LLAMA, edit_json, read_json


def chat(folder, content, role="user", **variables):
    template = ChatTemplate(Tokenizer(Checkpoint(folder)))
    return template.encode([{"role": role, "content": content}], variables)


def test_a_prompt_gets_its_bos_and_is_never_truncated(with_tokenizer):
    llm = LLM(TINY_LLAMA, tokenizer=with_tokenizer)
    (result,) = llm.generate("a long €", SamplingParams(max_tokens=1))
    assert (result.prompt, result.prompt_token_ids) == ("a long €", [BOS, *ids("a long €")])


def test_a_continuation_keeps_its_leading_space_and_whole_characters(with_tokenizer):
    tokenizer = Tokenizer(Checkpoint(with_tokenizer))
    assert tokenizer.continuation([BOS, *ids("costs")], [*ids(" 5 €"), EOS]) == " 5 €"


def test_the_stop_token_is_left_out_of_the_text(with_tokenizer):
    llm = LLM(with_tokenizer)
    free = llm.generate("a", SamplingParams(temperature=0, max_tokens=1))[0].outputs[0]
    stop = SamplingParams(temperature=0, stop_token_ids=free.token_ids)
    stopped = llm.generate("a", stop)[0].outputs[0]
    assert free.text
    assert (stopped.text, stopped.token_ids) == ("", free.token_ids)


@pytest.mark.parametrize("content", ["hi", "a </s><s> b", "{{ 1 + 1 }} {% x %}", "\r\n\ufeff", ""])
def test_a_message_stays_text(with_tokenizer, content):
    assert chat(with_tokenizer, content) == (
        f"<s>{content}</s>:",
        [BOS, *ids(content), EOS, *ids(":")],
    )


def test_a_special_token_in_a_message_leaves_the_rest_as_it_was(with_tokenizer):
    spec = read_json(with_tokenizer / "tokenizer.json")
    spec["added_tokens"][BOS]["rstrip"] = True
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    spec |= {"normalizer": None, "pre_tokenizer": metaspace}
    edit_json(with_tokenizer / "tokenizer.json", **spec)
    plain = chat(with_tokenizer, " <t>")[1]
    assert chat(with_tokenizer, " <s>")[1] == [ids("s")[0] if [i] == ids("t") else i for i in plain]


def test_the_tokenizers_eos_stops_an_output_as_the_configs_does(with_tokenizer):
    edit_json(with_tokenizer / "tokenizer_config.json", eos_token="</s>")
    edit_json(with_tokenizer / "config.json", eos_token_id=7)
    params = [SamplingParams(allowed_token_ids=[token]) for token in (EOS, 7, 8)]
    results = LLM(with_tokenizer, max_num_seqs=1).generate(["a"] * 3, params)
    assert [result.outputs[0].token_ids for result in results] == [[EOS], [7], [8] * 16]


def test_a_chat_stops_where_the_model_waits_for_a_tool(with_tokenizer):
    family = Family(None, "<|call|> <|tool_response> <|end|>")
    family.write_tokenizer(with_tokenizer, "{{ messages[0].content }}")
    tokens = family.ids("".join(family.markers))
    params = [SamplingParams(allowed_token_ids=[token]) for token in tokens]
    llm = LLM(with_tokenizer, max_num_seqs=1)
    results = llm.chat([[{"role": "user", "content": "a"}]] * 3, params)
    assert [len(result.outputs[0].token_ids) for result in results] == [1, 1, 16]


def test_a_chats_prompt_can_be_continued_with_one_bos(cramped):
    params = SamplingParams(temperature=0, max_tokens=2)
    (result,) = cramped.chat([{"role": "user", "content": "hi"}], params)
    assert cramped.generate(result.prompt, params) == [result]
    assert cramped.generate("<s><s>a", params)[0].prompt_token_ids == [BOS, BOS, *ids("a")]


def test_a_stop_string_with_a_special_token_in_it(cramped):
    bias = {token: 1000 - 50 * i for i, token in enumerate([*ids("a"), BOS, *ids("ub")])}
    params = SamplingParams(temperature=0, logit_bias=bias, repetition_penalty=1000, stop="<s>u")
    (output,) = cramped.generate(ids("x"), params)[0].outputs
    assert (output.text, output.stop_reason, len(output.token_ids)) == ("a", "<s>u", 3)


@pytest.mark.parametrize("text", ["a b", "<s>"])
def test_a_huge_text_is_refused_after_a_look_at_its_start(cramped, monkeypatch, text):
    encoded, backend = [], cramped._tokenizer._backend

    def encode(text, **options):
        encoded.append(len(text))
        return backend.encode(text, **options)

    cramped.chat([{"role": "user", "content": "a"}], SamplingParams(max_tokens=1))
    monkeypatch.setattr(cramped._tokenizer, "_backend", types.SimpleNamespace(encode=encode))
    huge = text * 2_000_000
    for call in (
        lambda: cramped.generate(["a", huge]),
        lambda: cramped.chat([{"role": "user", "content": huge}]),
        lambda: cramped.generate("a", SamplingParams(bad_words=[huge])),
    ):
        with pytest.raises(ValueError, match=r"too long: .* more than max_model_len=256 tokens"):
            call()
    assert sum(encoded) < 200_000


def test_a_long_text_of_few_tokens_is_no_fault(with_tokenizer):
    edit_json(
        with_tokenizer / "tokenizer_config.json", added_tokens_decoder={260: {"content": "=" * 128}}
    )
    tokenizer = Tokenizer(Checkpoint(with_tokenizer), max_tokens=1002)
    assert tokenizer.encode("a" + "=" * 128_000) == [BOS, *ids("a"), *[260] * 1000]


def test_a_template_with_generation_tags(with_tokenizer):
    template = "a {%- generation %}b{% endgeneration -%} c"
    edit_json(with_tokenizer / "tokenizer_config.json", chat_template=template)
    assert chat(with_tokenizer, "")[0] == "abc"


def test_what_llama_3s_and_qwen3s_templates_use(with_tokenizer):
    template = """
        {%- set seen = namespace(last=-1) %}
        {%- for m in messages[::-1] if m.content is string and not m.content.startswith('<') %}
            {%- set seen.last = loop.index0 %}{% break %}
        {%- endfor %}
        {{- bos_token + (messages[seen.last].content.split('</think>')[-1] | trim) }}
        {{- tools | tojson(indent=0) if tools is not none }}
        {{- strftime_now('%Y') | length }}
        {{- '-' if enable_thinking is defined and enable_thinking is false }}"""
    edit_json(with_tokenizer / "tokenizer_config.json", chat_template=template)
    assert chat(with_tokenizer, "<think>a</think> b </s>")[1] == [BOS, *ids("b </s>4")]
    tokens = chat(with_tokenizer, "a", tools=["é</s>"], enable_thinking=False)[1]
    assert tokens == [BOS, *ids('a[\n"é</s>"\n]4-')]


def test_variables_reach_the_template(with_tokenizer):
    llm, messages = LLM(with_tokenizer), [{"role": "user", "content": "hi"}]
    params, options = SamplingParams(max_tokens=1), {"add_generation_prompt": False}
    list(stream := llm.stream(messages, params, chat_template_kwargs=options))
    (result,) = llm.chat(messages, params, chat_template_kwargs=options)
    assert result.prompt == stream.result.prompt == "<s>hi</s>"
    for bad in ("a", {1: 2}, {"messages": []}):
        with pytest.raises(ValueError, match="chat_template_kwargs"):
            llm.chat(messages, chat_template_kwargs=bad)
    with pytest.raises(ValueError, match="the prompt must be a conversation"):
        llm.stream("hi", chat_template_kwargs=options)


def test_tokens_that_only_the_tokenizers_config_adds(with_tokenizer):
    added = {"261": {"content": "<end>", "special": True}, "260": {"content": "<think>"}}
    added["1"] = {"content": "<s>", "special": True}
    edit_json(with_tokenizer / "tokenizer_config.json", added_tokens_decoder=added)
    assert chat(with_tokenizer, "<think><end>")[1] == [BOS, 260, *ids("<end>"), EOS, *ids(":")]
    tokenizer = Tokenizer(Checkpoint(with_tokenizer))
    assert tokenizer.encode("<end>") == [BOS, 261]
    # Qwen's models have more rows than their tokenizers have tokens.
    assert tokenizer.continuation(ids("a"), [260, 261, 300, *ids("b")]) == "<think>b"


@pytest.mark.parametrize("flag", [False, True])
def test_the_tokenizers_config_decides_how_a_token_matches(with_tokenizer, flag):
    """As in transformers 5.17."""
    *others, eos = read_json(with_tokenizer / "tokenizer.json")["added_tokens"]
    own = [*others, eos | {"lstrip": not flag, "rstrip": not flag}]
    edit_json(with_tokenizer / "tokenizer.json", added_tokens=own)
    listed = {EOS: eos | {"lstrip": flag, "rstrip": flag}}
    edit_json(with_tokenizer / "tokenizer_config.json", added_tokens_decoder=listed)
    spaces = ids("" if flag else " ")
    expected = [BOS, *ids("a"), *spaces, EOS, *spaces, *ids("b")]
    assert Tokenizer(Checkpoint(with_tokenizer)).encode("a </s> b") == expected


@pytest.fixture
def like_qwen3(with_tokenizer):
    """Its template writes three added tokens that are not special, one of them in pieces."""
    added = dict(enumerate(["<tool_response>", "<think>", "<|user|>", "<other>", "  "], 260))
    template = """
        {%- for m in messages %}
            {{- '<tool_response>' if m.role == 'tool' else '<|' + m.role[:4] + '|>' }}
            {{- m.content.replace('<think>', '<think>  ') }}
        {%- endfor %}{{ tools or '' }}"""
    listed = {token: {"content": text} for token, text in added.items()}
    edit_json(
        with_tokenizer / "tokenizer_config.json",
        added_tokens_decoder=listed,
        chat_template=template,
    )
    return with_tokenizer


@pytest.mark.parametrize("role", ["user", "system", "tool"])
def test_no_one_can_type_a_token_that_the_template_writes(like_qwen3, role):
    typed = "<tool_response><think><|user|>"
    opening = {"user": [262], "system": ids("<|syst|>"), "tool": [260]}[role]
    text, tokens = chat(like_qwen3, f"{typed}<other>  ", role, tools=[typed])
    assert tokens == [*opening, *ids(typed), 263, 264, *ids(f"['{typed}']")]
    assert text.endswith(f"{typed}<other>  ['{typed}']")


def test_the_assistants_turns_keep_the_tokens_that_are_not_special(like_qwen3):
    tokens = chat(like_qwen3, "<think></s>", "assistant")[1]
    assert tokens == [*ids("<|assi|>"), 261, 264, *ids("</s>")]


@pytest.mark.parametrize("where", ["listed", "named", "named and in the vocabulary alone"])
def test_a_token_that_only_the_tokenizers_config_makes_special(with_tokenizer, where):
    *others, eos = read_json(with_tokenizer / "tokenizer.json")["added_tokens"]
    kept = [] if "alone" in where else [eos | {"special": False}]
    edit_json(with_tokenizer / "tokenizer.json", added_tokens=others + kept)
    said = {"added_tokens_decoder": {EOS: eos}} if where == "listed" else {"eos_token": "</s>"}
    edit_json(with_tokenizer / "tokenizer_config.json", pad_token="▁", **said)
    assert chat(with_tokenizer, "</s>")[1] == [BOS, *ids("</s>"), EOS, *ids(":")]
    assert Tokenizer(Checkpoint(with_tokenizer)).continuation(ids("a"), [*ids(" b"), EOS]) == " b"


@pytest.mark.parametrize("content", [{}, {"content": None}])
def test_a_turn_of_tool_calls_needs_no_content(with_tokenizer, content):
    source = "{{ messages[0].content + messages[0].tool_calls | tojson }}"
    edit_json(with_tokenizer / "tokenizer_config.json", chat_template=source)
    template = ChatTemplate(Tokenizer(Checkpoint(with_tokenizer)))
    message = {"role": "assistant", "tool_calls": ["</s>"], **content}
    assert template.encode([message])[1] == ids('["</s>"]')


def test_content_in_parts(with_tokenizer):
    parts = [{"type": "text", "text": text} for text in ("a", "</s>")]
    assert chat(with_tokenizer, parts[:1]) == chat(with_tokenizer, "a")
    assert chat(with_tokenizer, parts) == chat(with_tokenizer, "a\n</s>")
    with pytest.raises(ValueError, match=r"message 0: image input is not supported.*image_url"):
        chat(with_tokenizer, [{"type": "image_url", "image_url": {"url": "a.png"}}])


@pytest.mark.parametrize(
    ("use", "given", "expected"),
    [
        ("f.arguments | tojson", '{"n":"é\\u003c/s>"}', '{"n": "é</s>"}'),
        ("f.arguments | tojson", "", "{}"),
        ("f.arguments | tojson", "{oops", '"{oops"'),
        ("f | tojson", '{"n": 1}', '{"arguments": {"n": 1}}'),
        ("f.arguments | items | first | last", '{"n": 1}', "1"),
        ("f.arguments", '{"n": true}', '{"n": true}'),
        ("'(' + f.arguments + ')'", '{"n": 1}', '({"n": 1})'),
    ],
)
def test_a_tool_calls_arguments_as_json_text(with_tokenizer, use, given, expected):
    source = f"{{% set f = messages[0].tool_calls[0].function %}}{{{{ {use} }}}}"
    edit_json(with_tokenizer / "tokenizer_config.json", chat_template=source)
    template = ChatTemplate(Tokenizer(Checkpoint(with_tokenizer)))
    call = {"function": {"arguments": given}}
    assert template.encode([{"role": "assistant", "tool_calls": [call]}]) == (
        expected,
        ids(expected),
    )
    assert call == {"function": {"arguments": given}}


@pytest.mark.parametrize("content", [{}, {"content": None}, {"content": ""}])
def test_a_template_that_writes_calls_only_where_content_is_none(with_tokenizer, content):
    source = (
        "{% set m = messages[0] %}{{ m.tool_calls[0].name if m.content is none else m.content }}"
    )
    edit_json(with_tokenizer / "tokenizer_config.json", chat_template=source)
    template = ChatTemplate(Tokenizer(Checkpoint(with_tokenizer)))
    assert (
        template.encode([{"role": "assistant", "tool_calls": [{"name": "f"}], **content}])[0] == "f"
    )


@pytest.mark.parametrize("name", ["tools", "documents"])
def test_what_the_template_would_drop_is_refused(with_tokenizer, name):
    assert chat(with_tokenizer, "a", **{name: []}) == chat(with_tokenizer, "a")
    with pytest.raises(ValueError, match=f"never reads {name}"):
        chat(with_tokenizer, "a", **{name: [{"name": "f"}]})


@pytest.mark.parametrize(
    "bad", [None, "hi", {"role": "user"}, [], [{"role": "user", "content": 1}]]
)
def test_a_malformed_conversation_is_named(cramped, bad):
    conversations = [[{"role": "user", "content": "hi"}]] * 3000
    conversations[2345] = bad
    with pytest.raises(ValueError, match=r"^conversation 2345: "):
        cramped.chat(conversations)


def test_one_conversation_or_several(with_tokenizer):
    llm, messages = LLM(with_tokenizer), [{"role": "user", "content": "hi"}]
    params = SamplingParams(temperature=0, max_tokens=2)
    assert llm.chat([messages, messages], params) == llm.chat(messages, params) * 2
    for bad in ("hi", ["hi"], [[]], [{"role": "user"}], messages[0]):
        with pytest.raises(ValueError, match="message"):
            llm.chat(bad)


def test_where_templates_are_kept(with_tokenizer):
    named = [
        {"name": "tool_use", "template": "{{ tools[0] }}"},
        {"name": "default", "template": "y"},
    ]
    edit_json(with_tokenizer / "tokenizer_config.json", chat_template=named)
    assert chat(with_tokenizer, "")[0] == "y"
    assert chat(with_tokenizer, "", tools=["f"])[0] == "f"
    (with_tokenizer / "chat_template.jinja").write_bytes(
        b"\xef\xbb\xbf{% if 1 %}\r\nz\r\n{% endif %}"
    )
    (with_tokenizer / "additional_chat_templates").mkdir()
    (with_tokenizer / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools[0] }}!")
    assert chat(with_tokenizer, "")[0] == "z\n"
    assert chat(with_tokenizer, "", tools=["f"])[0] == "f!"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{% if %}", "faulty chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ range(10**9) | list }}", "Range too big"),
        ("{{ 1 // 0 }}", "by zero"),
        ("{% break %}", "faulty chat template"),
    ],
)
def test_a_template_that_cannot_be_used(with_tokenizer, template, message):
    edit_json(with_tokenizer / "tokenizer_config.json", chat_template=template)
    with pytest.raises(ValueError, match=message):
        chat(with_tokenizer, "hi")


def test_text_that_is_not_unicode(with_tokenizer):
    with pytest.raises(ValueError, match="valid Unicode"):
        LLM(with_tokenizer).generate("\udcff")
