"""GRPO without a Trainer, on the demo's task. Run it with `python` or `accelerate launch`."""

from functools import partial

import torch

from umbel import GRPOConfig, Learner, Prompts, Rollouts, losses


def policy_loss(samples, scores, step_tokens):
    """Return one pack's part of the loss. On-policy, the ratio is 1, and its gradient is the log-probability's."""
    advantages = torch.stack([sample.advantage for sample in samples]).to(scores.logprobs)
    ratio = (scores.logprobs - scores.logprobs.detach()).exp()
    return -(ratio * advantages[:, None] * scores.mask).sum() / step_tokens


def train(model, reward, rows, args, tokenizer=None):
    learner = Learner(model, args, tokenizer)
    rollouts = Rollouts(learner, reward)
    prompts = Prompts(rows, rollouts)
    optimizer = torch.optim.AdamW(learner.model.parameters(), args.learning_rate, weight_decay=0)

    for step in range(1, args.max_steps + 1):
        groups = rollouts.sample(batch := prompts.take(args.prompts_per_rollout))
        prompts.observe(batch, groups)
        samples = [sample for group in groups for sample in group.samples]
        advantages = losses.group_advantages(torch.stack([group.rewards for group in groups]).double())
        for sample, advantage in zip(samples, advantages.flatten(), strict=True):
            sample.advantage = advantage

        loss = partial(policy_loss, step_tokens=sum(sum(sample.loss_mask) for sample in samples))
        learner.forward_backward(learner.pack([sample for sample in samples if sample.advantage], loss))
        torch.nn.utils.clip_grad_norm_(learner.model.parameters(), args.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        print(f"Step {step}: reward {learner.metrics.flush()['reward']:.2f}")
    rollouts.close()
    learner.save(args.output_dir)
    return learner.model


if __name__ == "__main__":
    from demo import MODEL, SETTINGS, coin_rows, correct

    train(MODEL, correct, coin_rows(150, seed=0), GRPOConfig(**SETTINGS | {"output_dir": "outputs/own_loop"}))
