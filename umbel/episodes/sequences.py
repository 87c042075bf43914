"""Conversion of an episode's replies to training sequences.

Replies are merged into as few sequences as possible, such that each reply follows exactly the ids it was sampled after.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from umbel.arrays import joined_top, top_records
from umbel.episodes.chat import Context
from umbel.routes import merged
from umbel.transcript import Message, Transcript, Turn
from umbel.types import Completion, Prompt, Sample, Sequence, keyed

TURN_REWARDS = "turn_rewards"


@dataclass(eq=False)
class Reply:
    """One turn of the policy.

    Attributes:
        before: The context that the reply was sampled from.
        after: That context with the reply appended.
        message_index: The index of the reply's message in the transcript.
    """

    before: Context
    completion: Completion
    after: Context
    message_index: int
    reward: float | None = None

    @property
    def message(self) -> Message:
        return self.after.history[self.after.length - 1]


@dataclass
class _Chain:
    """Replies that fit in one sequence, because the context of each starts with the previous context and reply.

    A new image starts a new chain, because a sequence can have images only in its prompt.
    """

    replies: list[Reply] = field(default_factory=list)

    def leads_to(self, context: Context) -> bool:
        last = self.replies[-1].after
        if last.images != context.images:
            return False
        is_shared = last.buffer is not None and last.buffer is context.buffer and len(last.ids) <= len(context.ids)
        return is_shared or np.array_equal(context.ids[: len(last.ids)], last.ids)

    def span(self, reply: Reply) -> slice:
        """Return the position of `reply` within the sequence's completion."""
        start = len(self.replies[0].before.ids)
        return slice(len(reply.before.ids) - start, len(reply.after.ids) - start)

    def sequence(self) -> Sequence:
        first = self.replies[0].before
        ids = self.replies[-1].after.ids[len(first.ids) :]
        completions = [reply.completion for reply in self.replies]
        mask = np.zeros(len(ids), bool)
        for reply in self.replies:
            mask[self.span(reply)] = True

        def column(parts: list[Any], filler: Any) -> NDArray[Any]:
            values = np.full(len(ids), filler)
            values[mask] = np.concatenate(parts)
            return values

        logprobs, versions = [each.logprob_array for each in completions], [each.versions for each in completions]
        allowed = [np.full(each.length, None) if each.allowed is None else each.allowed for each in completions]
        records = [record for each in completions for record in each.routes]
        if (top := joined_top([(each.top, each.length) for each in completions])) is not None:
            top = column([top], top_records(top["ids"][:1], -np.inf)[0])
        return Sequence(
            first.ids,
            ids,
            mask,
            None if logprobs[0] is None else column(logprobs, np.float32(0)),
            None if versions[0] is None else column(versions, versions[0][0]),
            first.images,
            None if all(each.allowed is None for each in completions) else column(allowed, None),
            merged(records, keyed(self.replies[-1].after.ids, first.images), len(first.ids)) if records else (),
            top,
        )


def as_sample(prompt: Prompt, replies: list[Reply], transcript: Transcript) -> Sample:
    """Build the episode's sample, and record its turns and their summed reward in `transcript`."""
    chains: list[_Chain] = []
    for reply in replies:
        if (chain := next((each for each in reversed(chains) if each.leads_to(reply.before)), None)) is None:
            chains.append(chain := _Chain())
        chain.replies.append(reply)

    sequences, turns, offset = [chain.sequence() for chain in chains], [], 0
    for chain, sequence in zip(chains, sequences, strict=True):
        for reply in chain.replies:
            span = chain.span(reply)
            turns.append(Turn(offset + span.start, offset + span.stop, reply.message_index, reply.reward))
        offset += len(sequence.completion)
    transcript.turns = sorted(turns, key=lambda turn: turn.message)
    if rewards := [turn.reward for turn in turns if turn.reward is not None]:
        transcript.rewards[TURN_REWARDS] = sum(rewards)

    is_finished = transcript.ending not in ("turn_length", "episode_length")
    sample = Sample.from_sequences(prompt, sequences, is_finished) if sequences else Sample(prompt, Completion(()))
    sample.transcript = transcript
    if sample.has_crashed:
        sample.loss_mask = (False,) * sample.completion.length
    return sample
