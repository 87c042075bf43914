"""Small chat templates with the syntax and the quirks of each model family, and byte-level tokenizers for them."""

import re
from dataclasses import dataclass

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from umbel.data.template import ChatTemplate
from umbel.episodes.turn_format import TurnFormat

# With these, the ids of "t", "h" and "e" do not survive decoding and encoding. No merge can hide a line break.
MERGES = [("t", "h"), ("th", "e"), ("i", "n"), ("e", "r"), ("a", "n"), ("Ċ", "Ċ")]

# Every template starts with this: `text` reads content, and `last.user` is the place of the last user message.
COMMON = r"""
{% macro text(content) %}
  {% if content is string %}{{ content }}
  {% else %}{% for block in content %}{{ '<|image|>' if block.type == 'image' else block.text }}{% endfor %}{% endif %}
{% endmacro %}
{% set last = namespace(user=-1, name='') %}
{% for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}
{% set listing %}
  {% for t in tools or [] %}{{ ' ' + t.function.name + ': ' + t.function.description }}{% endfor %}
{% endset %}
"""

PLAIN = r"""
{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + text(m.content) + '<|im_end|>\n' }}{% endfor %}
{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
"""

CHATML = r"""
{% if tools %}{{ '<|im_start|>system\nTools:' + listing + '<|im_end|>\n' }}{% endif %}
{% for m in messages %}
  {% if m.role == 'tool' %}
    {% if loop.previtem.role != 'tool' %}<|im_start|>user{% endif %}
    {{ '\n<tool_response>\n' + text(m.content) + '\n</tool_response>' }}
    {% if loop.last or loop.nextitem.role != 'tool' %}{{ '<|im_end|>\n' }}{% endif %}
  {% else %}
    {{ '<|im_start|>' + m.role + '\n' }}
    {% if m.role == 'assistant' and loop.index0 > last.user %}THINKING{% endif %}
    {{ text(m.content) }}
    {% for c in m.tool_calls or [] %}
      {% if m.content or not loop.first %}{{ '\n' }}{% endif %}
      {{ '<tool_call>\n' }}CALL{{ '\n</tool_call>' }}
    {% endfor %}
    {{ '<|im_end|>\n' }}
  {% endif %}
{% endfor %}
{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}PROMPT{% endif %}
"""
JSON_CALL = "{{ {'name': c.function.name, 'arguments': c.function.arguments} | tojson }}"
XML_CALL = r"""
{{ '<function=' + c.function.name + '>\n' }}
{% for key, value in c.function.arguments.items() %}
  {{ '<parameter=' + key + '>\n' }}{{ value if value is string else value | tojson }}{{ '\n</parameter>\n' }}
{% endfor %}
</function>
"""
THOUGHT = r"{{ '<think>\n' + m.reasoning_content | default('') + '\n</think>\n\n' }}"
NO_THOUGHT = r"{% if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}"
OPEN_THOUGHT = NO_THOUGHT + r"{% if enable_thinking is not false %}{{ '<think>\n' }}{% endif %}"

LLAMA = r"""
{% macro header(role) %}{{ '<|start_header_id|>' + role + '<|end_header_id|>\n\n' }}{% endmacro %}
{{ bos_token }}
{% if tools %}{{ header('system') + 'Tools:' + listing }}<|eot_id|>{% endif %}
{% for m in messages %}
  {{ header('ipython' if m.role == 'tool' else m.role) }}
  {% if 'tool_calls' in m %}
    {% if m.tool_calls | length != 1 %}{{ raise_exception('One call at a time.') }}{% endif %}
    {{ {'name': m.tool_calls[0].function.name, 'parameters': m.tool_calls[0].function.arguments} | tojson }}
  {% else %}{{ m.content | tojson if m.role == 'tool' else m.content | trim }}{% endif %}
  <|eot_id|>
{% endfor %}
{% if add_generation_prompt %}{{ header('assistant') }}{% endif %}
"""

GPT_OSS = r"""
{% if tools %}<|start|>developer<|message|>Tools:{{ listing }}<|end|>{% endif %}
{% for m in messages %}
  {% set ends = loop.last and not add_generation_prompt %}
  {% if m.role == 'tool' %}
    <|start|>functions.{{ last.name }} to=assistant<|channel|>commentary<|message|>{{ m.content | tojson }}<|end|>
  {% elif m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>
  {% elif 'tool_calls' in m %}
    {% if m.content and m.thinking %}{{ raise_exception('Content or thinking, not both.') }}{% endif %}
    {% set answers = messages[loop.index:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') | list %}
    {% if (m.content or m.thinking) and not answers %}
      <|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>
    {% endif %}
    {% set last.name = m.tool_calls[0].function.name %}
    <|start|>assistant to=functions.{{ last.name }}<|channel|>commentary json<|message|>
    {{ m.tool_calls[0].function.arguments | tojson }}<|call|>
  {% else %}
    {% if ends and m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}
    <|start|>assistant<|channel|>final<|message|>{{ m.content }}{{ '<|return|>' if ends else '<|end|>' }}
  {% endif %}
{% endfor %}
{% if add_generation_prompt %}<|start|>assistant{% endif %}
"""

GLM = r"""
{{ bos_token }}
{% if tools %}{{ '<|system|>\nTools:' + listing }}{% endif %}
{% for m in messages %}
  {% if m.role == 'tool' %}
    {% if loop.previtem.role != 'tool' %}<|observation|>{% endif %}
    {{ '\n<tool_response>\n' + m.content + '\n</tool_response>' }}
  {% elif m.role == 'assistant' %}
    {{ '<|assistant|>\n<think>' }}{{ m.reasoning_content if loop.index0 > last.user }}</think>
    {{ '\n' + m.content if m.content }}
    {% for c in m.tool_calls or [] %}
      {{ '\n<tool_call>' + c.function.name + '\n' }}
      {% for key, value in c.function.arguments.items() %}
        {{ '<arg_key>' + key + '</arg_key>\n<arg_value>' }}{{ value if value is string else value | tojson }}
        {{ '</arg_value>\n' }}
      {% endfor %}
      </tool_call>
    {% endfor %}
  {% else %}{{ ('<|user|>\n' if m.role == 'user' else '<|system|>\n') + text(m.content) }}{% endif %}
{% endfor %}
{% if add_generation_prompt %}<|assistant|>{% endif %}
"""

GEMMA = r"""
{% macro spelt(value) %}{{ '<|"|>' + value + '<|"|>' if value is string else value | tojson }}{% endmacro %}
{{ bos_token }}
{% if tools %}{{ '<|turn>system\nTools:' + listing + '<turn|>\n' }}{% endif %}
{% for m in messages %}
  {% if m.role == 'assistant' %}
    {% if loop.previtem.role != 'tool' %}{{ '<|turn>model\n' }}{% endif %}
    {% if m.tool_calls and m.reasoning_content and loop.index0 > last.user %}
      {{ '<|channel>thought\n' + m.reasoning_content + '\n<channel|>' }}
    {% endif %}
    {% for c in m.tool_calls or [] %}
      <|tool_call>call:{{ c.function.name + '{' }}
      {% for key, value in c.function.arguments | dictsort %}
        {{ key }}:{{ spelt(value) }}{{ ',' if not loop.last }}
      {% endfor %}
      }<tool_call|>
    {% endfor %}
    {% set results = namespace(open=true, any=false) %}
    {% for r in messages[loop.index:] %}
      {% set results.open = results.open and r.role == 'tool' %}
      {% if results.open %}
        {% set results.any = true %}
        {% for c in m.tool_calls if c.get('id') == r.get('tool_call_id') %}
          {% set last.name = c.function.name %}
        {% endfor %}
        <|tool_response>response:{{ last.name }}{value:{{ spelt(r.content) }}}<tool_response|>
      {% endif %}
    {% endfor %}
    {{ m.content }}
    {% if m.tool_calls and not results.any %}<|tool_response>
    {% elif m.content or not results.any %}{{ '<turn|>\n' }}{% endif %}
  {% elif m.role != 'tool' %}{{ '<|turn>' + m.role + '\n' + text(m.content) + '<turn|>\n' }}{% endif %}
{% endfor %}
{% if add_generation_prompt and messages[-1].role != 'tool' %}{{ '<|turn>model\n' }}{% endif %}
"""

DEEPSEEK = r"""
{{ bos_token }}{{ 'Tools:' + listing if tools }}
{% for m in messages %}
  {% if m.role == 'tool' %}<｜tool▁output▁begin｜>{{ m.content }}<｜tool▁output▁end｜>
  {% elif m.role == 'assistant' %}
    {% if loop.previtem.role != 'tool' %}<｜Assistant｜></think>{% endif %}
    {{ m.content.split('</think>')[-1] | trim }}
    {% for c in m.tool_calls or [] %}
      {{ '<｜tool▁calls▁begin｜>' if loop.first }}
      <｜tool▁call▁begin｜>CALL<｜tool▁call▁end｜>{{ '<｜tool▁calls▁end｜>' if loop.last }}
    {% endfor %}
    {{ eos_token }}
  {% else %}{{ '<｜User｜>' + m.content }}{% endif %}
{% endfor %}
{% if add_generation_prompt and messages[-1].role != 'tool' %}
  <｜Assistant｜>{{ '<think>' if thinking else '</think>' }}
{% endif %}
"""
DEEPSEEK_V3_CALL = r"{{ 'function<｜tool▁sep｜>' + c.function.name + '\n```json\n' + c.function.arguments + '\n```' }}"
DEEPSEEK_CALL = "{{ c.function.name }}<｜tool▁sep｜>{{ c.function.arguments | tojson }}"

LFM = r"""
{{ bos_token }}
{% if tools %}{{ '<|im_start|>system\nTools:' + listing + '<|im_end|>\n' }}{% endif %}
{% for m in messages %}
  {{ '<|im_start|>' + m.role + '\n' }}
  {% if m.thinking is defined and loop.index0 > last.user %}<think>{{ m.thinking }}</think>{% endif %}
  {{ text(m.content) }}
  {% for c in m.tool_calls or [] %}
    {{ '<|tool_call_start|>[' if loop.first else ', ' }}{{ c.function.name }}(
    {% for key, value in c.function.arguments.items() %}
      {{ key }}={{ "'" + value + "'" if value is string else value }}{{ ', ' if not loop.last }}
    {% endfor %}
    ){{ ']<|tool_call_end|>' if loop.last }}
  {% endfor %}
  {{ '<|im_end|>\n' }}
{% endfor %}
{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
"""

MISTRAL = r"""
{% macro checked(id) %}{{ id if id | length == 9 else raise_exception('Ids have nine characters.') }}{% endmacro %}
{{ bos_token }}
{% for m in messages %}
  {% if m.role == 'tool' %}[TOOL_RESULTS]{{ checked(m.tool_call_id) }}[TOOL_CONTENT]{{ m.content }}[/TOOL_RESULTS]
  {% elif m.role == 'assistant' %}
    {{ m.content }}
    {% for c in m.tool_calls or [] %}
      [TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ checked(c.id) }}[ARGS]{{ c.function.arguments | tojson }}
    {% endfor %}
    {{ eos_token }}
  {% else %}
    {% if tools and loop.index0 == last.user %}[AVAILABLE_TOOLS]{{ listing }}[/AVAILABLE_TOOLS]{% endif %}
    [INST]{{ text(m.content) }}[/INST]
  {% endif %}
{% endfor %}
"""


def chatml(call, thinking="", prompt=""):
    return CHATML.replace("CALL", call).replace("THINKING", thinking).replace("PROMPT", prompt)


@dataclass(frozen=True)
class Family:
    template: str
    eos: str = "<|im_end|>"
    unrendered: tuple[str, ...] = ()

    @property
    def source(self):
        """Only what is in quotes makes white space."""
        return "".join(line.strip() for line in (COMMON + self.template).splitlines())


FAMILIES = {
    "hermes": Family(chatml(JSON_CALL)),
    "thinking": Family(
        chatml(JSON_CALL, "{% if loop.last or m.reasoning_content %}" + THOUGHT + "{% endif %}", NO_THOUGHT)
    ),
    "plain": Family(PLAIN),
    "qwen-xml": Family(chatml(XML_CALL, THOUGHT, OPEN_THOUGHT)),
    "llama": Family(LLAMA, "<|eot_id|>", ("<|eom_id|>", "<|python_tag|>")),
    "gpt-oss": Family(GPT_OSS, "<|return|>", ("<|constrain|>",)),
    "glm": Family(GLM, "<|endoftext|>"),
    "gemma-4": Family(GEMMA, "<eos>"),
    "deepseek-v3": Family(DEEPSEEK.replace("CALL", DEEPSEEK_V3_CALL), "<｜end▁of▁sentence｜>"),
    "deepseek-v3.1": Family(DEEPSEEK.replace("CALL", DEEPSEEK_CALL), "<｜end▁of▁sentence｜>"),
    "lfm": Family(LFM),
    "mistral": Family(MISTRAL, "</s>"),
}

SPECIAL = re.compile(r"""<\|[\w"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|\[/?[A-Z][A-Z_]{2,}\]""")
# As in Qwen and GLM, these are single tokens that `skip_special_tokens` keeps.
ADDED = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>")


def chat_tokenizer(family="hermes", prefix_space=None):
    """Ids 0, 1 and 2 are pad, bos and eos. `<|image|>` stands for an image."""
    chosen = FAMILIES[family]
    return tokenizer_for(chosen.source, chosen.eos, chosen.unrendered, prefix_space)


def tokenizer_for(template, eos, more_special=(), prefix_space=None):
    """With `prefix_space` ("first" or "always") it works as SentencePiece does, and otherwise on bytes."""
    special = list(dict.fromkeys(["<pad>", "<s>", eos, *SPECIAL.findall(template), *more_special]))
    if prefix_space:
        alphabet, merges = ["▁", *"theinra", *(f"<0x{byte:02X}>" for byte in range(256))], MERGES[:-1]
    else:
        alphabet, merges = sorted(pre_tokenizers.ByteLevel.alphabet()), MERGES
    tokens = [*special, *alphabet, *("".join(pair) for pair in merges)]
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges, byte_fallback=bool(prefix_space)))
    if prefix_space:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prefix_space, split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        core.decoder = decoders.Sequence(steps)
    else:
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        core.decoder = decoders.ByteLevel()
    if "bos_token" in template:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    core.add_special_tokens(special)
    core.add_tokens([AddedToken(token, normalized=False) for token in dict.fromkeys(ADDED.findall(template))])
    names = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": eos}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **names)


def turn_format(tokenizer, **options):
    return TurnFormat(ChatTemplate(tokenizer, options=options))
