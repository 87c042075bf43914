"""Train on the demo's task with each generation backend in turn, and report the accuracy and the sampling speed."""

import argparse
import json
import subprocess
import sys
import tempfile
from contextlib import contextmanager, nullcontext

from examples.demo import MODEL, SETTINGS, coin_rows, correct
from umbel import GRPOConfig, GRPOTrainer
from umbel.utils.tensors import has_native_bf16

PORT = 8417
BACKENDS = {
    "engine": {},
    "generate": {"generation_backend": "generate"},
    "continuous batching": {"use_transformers_continuous_batching": True},
    "vLLM in process": {"use_vllm": True},
    "vLLM server": {"use_vllm": True, "vllm_mode": "server", "vllm_server_port": PORT},
}


@contextmanager
def cpu_server():
    dtype = "bfloat16" if has_native_bf16(on_cpu=True) else "float32"
    flags = f"--port {PORT} --dtype {dtype} --enforce-eager --kv-cache-memory-bytes {2**30}"
    with subprocess.Popen([sys.executable, "-m", "umbel", "serve", MODEL, *flags.split()], stdout=sys.stderr) as server:
        try:
            yield
        finally:
            server.terminate()


def run(name: str, steps: int) -> dict:
    with tempfile.TemporaryDirectory() as folder, cpu_server() if name == "vLLM server" else nullcontext():
        options = {"output_dir": folder, "max_steps": steps, "logging_steps": 1, "num_generations_eval": 4}
        config = GRPOConfig(**SETTINGS | options | BACKENDS[name], use_cpu=True, disable_tqdm=True)
        trainer = GRPOTrainer(MODEL, correct, config, coin_rows(150, seed=0), coin_rows(24, seed=1))
        before = trainer.evaluate()["eval_reward"]
        trainer.train()
        logs = [log for log in trainer.state.log_history if "step_time" in log]
        after = trainer.evaluate()["eval_reward"]
        trainer.close()
    tokens = sum(log["completions/mean_length"] for log in logs) * config.generation_batch_size
    sampling, syncing = (sum(log[f"time/{phase}"] for log in logs) for phase in ("sampling", "syncing"))
    return {"before": before, "after": after, "speed": tokens / sampling, "sync": syncing / steps}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=list(BACKENDS))
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        print(f"\nRESULT {json.dumps(run(options.worker, options.steps))}", flush=True)
        return

    print(
        "| Backend | Accuracy before | After | Tokens per second | Seconds to sync and check |\n|---|---|---|---|---|"
    )
    for name in options.backends:
        command = [
            sys.executable,
            "-m",
            "benchmarks.techniques.backends",
            "--worker",
            name,
            "--steps",
            str(options.steps),
        ]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(f"{name} failed:\n{done.stderr[-5000:]}")
        row = json.loads(done.stdout.rpartition("\nRESULT ")[2].splitlines()[0])
        print(
            f"| {name} | {row['before']:.2f} | {row['after']:.2f} | {row['speed']:.0f} | {row['sync']:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
