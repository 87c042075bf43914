"""Counts of turns, tool calls and tokens, which show whether both libraries did the same work in a step."""

from transformers import TrainerCallback

from benchmarks.speed.agent_workload import Store


class AgentWork(TrainerCallback):
    """A callback that keeps each step's counts. Its `store` is in warm-up mode for the first `warm_up_steps` steps."""

    def __init__(self, most_seconds: float, warm_up_steps: int):
        self.store, self.steps, self._warm_up_steps = Store(most_seconds), [], warm_up_steps

    def count(self, completions: list[list[dict]], completion_ids: list[list[int]]) -> None:
        turns = [message for messages in completions for message in messages if message["role"] == "assistant"]
        seconds, self.store.seconds = self.store.seconds, []
        self.steps.append(
            {
                "turns": len(turns),
                "calls": len(seconds),
                "tool seconds": round(sum(seconds), 1),
                "tokens with results": sum(map(len, completion_ids)),
            }
        )
        self._episodes = len(completions)
        self.store.is_warming_up = len(self.steps) < self._warm_up_steps

    def on_log(self, *_, logs, **__):
        if "completions/mean_length" in logs:  # this metric excludes tool results
            self.steps[-1]["tokens sampled"] = round(logs["completions/mean_length"] * self._episodes)
