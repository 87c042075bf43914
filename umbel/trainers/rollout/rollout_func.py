"""Calling a user's own `rollout_func`, and reading what it returns."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from umbel.routes import Routes, merged
from umbel.types import Completion, Ids, Prompt, Sample, keyed

_ROLLOUT_KEYS = ("prompt_ids", "completion_ids", "logprobs", "env_mask", "prompt_images")


class Asked(NamedTuple):
    """The prompts that a `rollout_func` has passed to the trainer's `generate`, and the routes of their samples."""

    prompts: list[Prompt]
    routes: list[Routes]


def rollout_keywords(function: Callable[..., Any], prompts: Sequence[Prompt]) -> dict[str, Any]:
    """Return those of `rows` and `requests` that `function` requires after its first two parameters."""
    offered = {"rows": [prompt.row for prompt in prompts], "requests": list(prompts)}
    later = list(inspect.signature(function).parameters.values())[2:]
    return {each.name: offered[each.name] for each in later if each.name in offered and each.default is each.empty}


def read_rollout(
    prompts: Sequence[Prompt], output: Any, stop_ids: Ids, sampled: Sequence[Prompt] = (), routes: Sequence[Routes] = ()
) -> list[Sample]:
    """Turn the `output` of a `rollout_func` into one sample for each of `prompts`.

    `sampled` holds the prompts that the function passed to the trainer's `generate`, and `routes` those that it got.
    """
    if not isinstance(output, Mapping) or not {"prompt_ids", "completion_ids"} <= output.keys():
        found = f"the keys {list(output)}" if isinstance(output, Mapping) else f"a {type(output).__name__}"
        raise ValueError(f"`rollout_func` returned {found}. Return a dict with 'prompt_ids' and 'completion_ids'.")
    if "prompt_images" not in output and _image_keys(sampled) - _image_keys(prompts):
        raise ValueError(
            "`rollout_func` sampled from other images than its rows have, which the ids do not show. Return each "
            "prompt's `images` under the key 'prompt_images'."
        )
    columns = {key: _per_prompt(key, values, len(prompts)) for key, values in output.items()}
    return [
        _read_sample(prompt, {key: values[index] for key, values in columns.items()}, stop_ids, routes)
        for index, prompt in enumerate(prompts)
    ]


def _read_sample(prompt: Prompt, fields: dict[str, Any], stop_ids: Ids, routes: Sequence[Routes]) -> Sample:
    prompt_ids, ids, logprobs, env_mask, images = (fields.pop(key, None) for key in _ROLLOUT_KEYS)
    if prompt_ids is None or ids is None or not len(prompt_ids):
        raise ValueError(f"`rollout_func` must give row {prompt.index} a completion, and at least one prompt token.")
    completion = Completion(ids, not len(ids) or int(ids[-1]) in stop_ids, logprobs)
    prompt = replace(prompt, ids=prompt_ids, images=prompt.images if images is None else tuple(images))
    if routes:
        keys = keyed([*prompt.ids, *completion.ids], prompt.images)
        completion = replace(completion, routes=merged(routes, keys, len(prompt.id_array)))
    return Sample(prompt, completion, () if env_mask is None else env_mask, fields)


def _image_keys(prompts: Sequence[Prompt]) -> set[int]:
    return {span.key for prompt in prompts for span in prompt.images}


def _per_prompt(key: str, values: Any, count: int) -> Sequence[Any]:
    if isinstance(values, str | Mapping) or not hasattr(values, "__len__"):
        if values is not None and key in _ROLLOUT_KEYS:
            raise ValueError(f"`rollout_func` returned {values!r:.80} for {key!r}. Return a list for each prompt.")
        return [values] * count
    if len(values) != count:
        raise ValueError(
            f"`rollout_func` returned {len(values)} entries for {key!r}, but was given {count} prompts. They are "
            "already repeated once for each completion, so return one entry for each."
        )
    return values
