"""Code that runs inside vLLM's workers."""

from typing import Any

WORKER_EXTENSION = f"{__name__}.WorkerExtension"


class WorkerExtension:
    """The methods that vLLM mixes into its worker class when it is started with `--worker-extension-cls`."""

    def repack_head(self: Any) -> None:
        """Rebuild the packed copy of the output head's weight that vLLM uses on a CPU.

        Reloading the weights does not update that copy if the head is tied to the embedding.
        """
        for module in self.model_runner.get_model().modules():
            if hasattr(module, "cpu_linear") and hasattr(module, "num_embeddings") and module.weight.numel():
                module.quant_method.process_weights_after_loading(module)
