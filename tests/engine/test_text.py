import pytest

from jax_infer import LLM, SamplingParams
from jax_infer.engine.chat import ChatTemplate
from jax_infer.engine.tokenizer import Tokenizer
from jax_infer.models.checkpoint import Checkpoint
from tests.byte_tokenizer import BOS, EOS, ids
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


def test_the_tokenizers_eos_serves_where_the_config_has_none(with_tokenizer):
    edit_json(with_tokenizer / "tokenizer_config.json", eos_token="</s>")
    assert LLM(with_tokenizer)._intake.row_format.eos_token_ids == (EOS,)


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
    for bad in ("a", {1: 2}, {"messages": []}, {"continue_final_message": True}):
        with pytest.raises(ValueError, match="chat_template_kwargs"):
            llm.chat(messages, chat_template_kwargs=bad)
    with pytest.raises(ValueError, match="prompt must be a conversation"):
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
    source = "{{ messages[0].tool_calls | tojson }}"
    edit_json(with_tokenizer / "tokenizer_config.json", chat_template=source)
    template = ChatTemplate(Tokenizer(Checkpoint(with_tokenizer)))
    message = {"role": "assistant", "tool_calls": ["</s>"], **content}
    assert template.encode([message])[1] == ids('["</s>"]')


def test_one_conversation_or_several(with_tokenizer):
    llm, messages = LLM(with_tokenizer), [{"role": "user", "content": "hi"}]
    params = SamplingParams(temperature=0, max_tokens=2)
    assert llm.chat([messages, messages], params) == llm.chat(messages, params) * 2
    for bad in ("hi", ["hi"], [[]], [{"role": "user"}], messages[0]):
        with pytest.raises(ValueError, match="message"):
            llm.chat(bad)


def test_where_templates_are_kept(with_tokenizer):
    named = [{"name": "tool_use", "template": "x"}, {"name": "default", "template": "y"}]
    edit_json(with_tokenizer / "tokenizer_config.json", chat_template=named)
    assert chat(with_tokenizer, "")[0] == "y"
    assert chat(with_tokenizer, "", tools=["f"])[0] == "x"
    (with_tokenizer / "chat_template.jinja").write_bytes(
        b"\xef\xbb\xbf{% if 1 %}\r\nz\r\n{% endif %}"
    )
    assert chat(with_tokenizer, "")[0] == "z\n"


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
