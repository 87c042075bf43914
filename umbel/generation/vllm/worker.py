"""Code that runs inside vLLM's workers."""

from typing import Any

WORKER_EXTENSION = f"{__name__}.WorkerExtension"


class WorkerExtension:
    """vLLM mixes this class into its worker, by `--worker-extension-cls`."""

    def repack_head(self: Any) -> None:
        """On a CPU, the head multiplies by a packed copy of its weight, which a reload does not renew if it is tied."""
        for module in self.model_runner.get_model().modules():
            if hasattr(module, "cpu_linear") and hasattr(module, "num_embeddings") and module.weight.numel():
                module.quant_method.process_weights_after_loading(module)
