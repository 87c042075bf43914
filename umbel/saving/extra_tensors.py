"""Preserving tensors for which transformers builds no module, such as a multi-token prediction head."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from umbel.utils.models import stored_revision

_EXTRA_SHARD = "model-extra.safetensors"
_LAYER = re.compile(r"(?:^|model\.)layers\.(\d+)\.")
_MTP_LAYER_COUNT = re.compile(r'("(?:mtp_num_hidden_layers|num_nextn_predict_layers)": )\d+')


def carry_extra_tensors(
    model: PreTrainedModel, folder: Path, options: Mapping[str, Any], fallback: Path | None
) -> None:
    """Copy such tensors from the files that `model` was loaded from to the model that was just saved in `folder`."""
    location = {key: options[key] for key in ("subfolder", "cache_dir") if key in options}
    location |= {"revision": stored_revision(model), "local_files_only": True}
    if not (source := _find(model.name_or_path, CONFIG_NAME, location) or _find(str(fallback or ""), CONFIG_NAME, {})):
        return
    stored, saved, config = _files_by_tensor(source.parent), _files_by_tensor(folder), json.loads(source.read_bytes())
    # A source of another model type, or with another naming scheme, differs in more than its extra tensors.
    if config.get("model_type") != model.config.model_type or 2 * len(stored.keys() & saved.keys()) < len(saved):
        return
    own = saved.keys() | model.state_dict().keys()
    roots, ignored = set(map(_root, own)), model._keys_to_ignore_on_load_unexpected or ()
    depth = config.get("text_config", config).get("num_hidden_layers")

    def is_extra(name: str) -> bool:
        layer = _LAYER.search(name)  # some models store a multi-token prediction head as one more layer
        is_beyond = layer and depth == model.config.get_text_config().num_hidden_layers and int(layer[1]) >= depth
        return bool(is_beyond) or _root(name) not in roots or any(re.search(each, name) for each in ignored)

    names = list(filter(is_extra, sorted(stored.keys() - own)))
    if not names:
        return
    if config.get("quantization_config") and not getattr(model, "is_quantized", False):
        # Quantized tensors are unusable in a dequantized model, so drop them and remove their layers from the config.
        (folder / CONFIG_NAME).write_text(_MTP_LAYER_COUNT.sub(r"\g<1>0", (folder / CONFIG_NAME).read_text()))
        return
    extra = {}
    for name in names:
        with safe_open(stored[name], "pt") as file:
            extra[name] = file.get_tensor(name)
    if (path := folder / SAFE_WEIGHTS_INDEX_NAME).exists():
        save_file(extra, folder / _EXTRA_SHARD, {"format": "pt"})
        index = json.loads(path.read_bytes())
        index["weight_map"] |= dict.fromkeys(extra, _EXTRA_SHARD)
        path.write_text(json.dumps(index, indent=2, sort_keys=True))
    else:
        save_file(load_file(folder / SAFE_WEIGHTS_NAME) | extra, folder / _EXTRA_SHARD, {"format": "pt"})
        (folder / _EXTRA_SHARD).replace(folder / SAFE_WEIGHTS_NAME)


def _find(name: str, file: str, location: Mapping[str, Any]) -> Path | None:
    with suppress(OSError, ValueError):  # the model was built in memory, or its source is gone
        return Path(path) if name and (path := cached_file(name, file, **location)) else None
    return None


def _files_by_tensor(folder: Path) -> dict[str, Path]:
    if (index := folder / SAFE_WEIGHTS_INDEX_NAME).exists():
        return {name: folder / file for name, file in json.loads(index.read_bytes())["weight_map"].items()}
    if not (path := folder / SAFE_WEIGHTS_NAME).exists():
        return {}
    with safe_open(path, "pt") as file:
        return dict.fromkeys(file.keys(), path)


def _root(name: str) -> str:
    return name.removeprefix("model.").partition(".")[0]
