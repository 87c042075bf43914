"""Measure the gap between the sampler's and the trainer's log-probabilities in bf16, with and without routing replay.

Each run is one GRPO step of a small mixture of experts with random weights, sampled by Umbel's engine. The run without
replay samples the same tokens, and drops their routes.
"""

import argparse
import tempfile
from dataclasses import replace

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PrinterCallback

from tests.support.models import SHARED, tiny_tokenizer
from umbel import GRPOConfig, GRPOTrainer

SHAPE = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4, "num_experts_per_tok": 4}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 16, "initializer_range": 0.15}
FAMILIES = {
    "qwen3_moe": {"num_experts": 32, "moe_intermediate_size": 64, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": 32},
    "gpt_oss": {"num_local_experts": 32},
    "glm4_moe": {"n_routed_experts": 32, "moe_intermediate_size": 64, "first_k_dense_replace": 0},
}


def measure(family, replays, seed=0, completions=16, tokens=128, on_cpu=True):
    """Return the largest and the mean gap, the share of changed routes, and whether every router has moved."""
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **SHARED | SHAPE | FAMILIES[family] | {"max_position_embeddings": 2048})
    model, gaps = AutoModelForCausalLM.from_config(config, dtype=torch.float32), []
    routers = {name: each for name, each in model.named_parameters() if name.endswith(("gate.weight", "router.weight"))}
    before = {name: each.detach().clone() for name, each in routers.items()}

    class Watching(GRPOTrainer):
        def generate(self, prompts):
            samples = super().generate(prompts)
            for sample in () if replays else samples:
                sample.completion = replace(sample.completion, routes=())
            return samples

        def token_loss(self, batch):
            gaps.append((batch.logprobs.detach() - batch.sampler_logprobs)[batch.mask].abs())
            return super().token_loss(batch)

    with tempfile.TemporaryDirectory() as folder:
        args = GRPOConfig(
            folder,
            routing_replay=True,
            bf16=True,
            use_cpu=on_cpu,
            seed=seed,
            per_device_train_batch_size=completions,
            num_generations=4,
            max_completion_length=tokens,
            generation_kwargs={"eos_token_id": 1},
            router_aux_loss_coef=0.0,  # Any change in a router then comes from the policy's loss.
            optim="sgd",
            learning_rate=0.01,
            max_steps=1,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        rows = [{"prompt": "say " + letter * 8} for letter in "abcdefgh"]
        trainer = Watching(model, parity, args, rows, processing_class=tiny_tokenizer())
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    gap = torch.cat(gaps)
    return {
        "tokens": len(gap),
        "largest": gap.max().item(),
        "mean": gap.mean().item(),
        "changed": trainer.state.log_history[0].get("routing/changed_ratio"),
        "routers_learn": bool(routers) and all((each.cpu() != before[name]).any() for name, each in routers.items()),
    }


def parity(completion_ids, **_):
    return [float(sum(ids) % 2) for ids in completion_ids]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--completions", type=int, default=32)
    parser.add_argument("--gpu", action="store_true")
    options = parser.parse_args()
    for family in FAMILIES:
        for seed in range(options.seeds):
            free, replayed = (
                measure(family, each, seed, options.completions, on_cpu=not options.gpu) for each in (False, True)
            )
            print(
                f"{family}, seed {seed}, {free['tokens']} tokens: largest gap {free['largest']:.3f} -> "
                f"{replayed['largest']:.3f} ({free['largest'] / replayed['largest']:.1f}x), mean {free['mean']:.4f} -> "
                f"{replayed['mean']:.4f}, {replayed['changed']:.1%} of routes changed, routers learn: "
                f"{replayed['routers_learn']}"
            )
