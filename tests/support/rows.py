"""Looking at what a row was encoded as."""

from itertools import groupby

from tests.support.models import tiny_tokenizer


def closing_tokenizer():
    """The tiny tokenizer, with a template that closes each turn."""
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "<s>{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    tokenizer.chat_template += "{% if add_generation_prompt %}a:{% endif %}"
    return tokenizer


def runs(sequence):
    """Each run of targets or of other tokens, as the ids before it, its own ids, and whether they are targets."""
    ids, start = [*sequence.prompt.tolist(), *sequence.completion.tolist()], 0
    for is_target, run in groupby([False] * len(sequence.prompt) + sequence.loss_mask.tolist()):
        stop = start + len(list(run))
        yield ids[:start], ids[start:stop], is_target
        start = stop


def shown(sample, tokenizer):
    """Each sequence as text, with its targets in «marks»."""
    return [
        "".join(
            f"«{tokenizer.decode(ids)}»" if is_target else tokenizer.decode(ids) for _, ids, is_target in runs(each)
        )
        for each in sample.sequences
    ]


def replies(sample):
    """Each run of targets, after all the ids that come before it."""
    return [(before, ids) for each in sample.sequences for before, ids, is_target in runs(each) if is_target]
