"""Self-distillation from the initial model with each row's `solution` in its prompt. It takes `umbel grpo`'s flags."""

from dataclasses import replace

import torch

from umbel import GRPOConfig, GRPOTrainer, MicroBatch, Prompt, Sample
from umbel.scripts import run_training


class SelfDistillationTrainer(GRPOTrainer):
    """A trainer that adds the teacher-to-student log-ratio to each token's advantage, which lowers the reverse KL."""

    needs_reference = True

    def privileged(self, prompt: Prompt) -> Prompt:
        hint, content = f"The answer is {prompt.row['solution']}. ", prompt.content
        if isinstance(content, str):
            return self.encode_prompt(hint + content)
        last = content[-1]["content"]  # a list of content blocks if the row has images
        content[-1]["content"] = (hint if isinstance(last, str) else [{"type": "text", "text": hint}]) + last
        return self.encode_prompt(content)

    def compute_rewards(self, samples: list[Sample]) -> torch.Tensor:
        rewards = super().compute_rewards(samples)
        hinted = [Sample(self.privileged(sample.prompt), sample.completion) for sample in samples]
        for sample, scores in zip(samples, self.score(hinted, "reference"), strict=True):
            sample.extras["teacher"] = scores.logprobs
        return rewards

    def token_loss(self, batch: MicroBatch) -> torch.Tensor:
        gains = batch.extra("teacher") - batch.old_logprobs
        self.log_metric("distillation/reverse_kl", -gains, batch.mask)
        return super().token_loss(replace(batch, advantages=batch.advantages + gains))


if __name__ == "__main__":
    run_training(SelfDistillationTrainer, GRPOConfig, output_dir="outputs/self_distillation", num_generations=1)
