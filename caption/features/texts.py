"""What the text tower of a SigLIP encoder makes of each word. It is needed only to start a model."""

import hashlib
import logging
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from caption.base.cache import cache_root
from caption.base.progress import progress
from caption.features.cache import FeatureCache

log = logging.getLogger(__name__)
PROMPT = "a photo of a {}."
AT_ONCE = 16


@torch.no_grad()
def text_vectors(
    name: str, words: Sequence[str], device: torch.device, cache: str | Path | None = None
) -> Tensor:
    """[words, channels], in the space that the towers share. Each word is worked out once, and cached."""
    import transformers

    name = re.sub(r"^hf[-_]hub:", "", name)
    tower = transformers.AutoModel.from_pretrained(name, trust_remote_code=False).text_model.float()
    weights = hashlib.sha256(tower.head.weight.detach().numpy().tobytes()).hexdigest()[:24]
    folder = re.sub(r"[^\w.-]", "_", name)[-60:]
    store = FeatureCache(cache_root(cache) / f"{folder}-words-{weights}", (tower.head.out_features,))
    prompts = [PROMPT.format(word) for word in words]
    keys = {prompt: hashlib.sha256(ascii(prompt).encode()).digest()[:16] for prompt in prompts}
    if missing := [prompt for prompt, key in keys.items() if store.get(key) is None]:
        tokeniser = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        # It was trained on texts padded to this length, and makes little sense of shorter ones.
        padding = {
            "padding": "max_length",
            "truncation": True,
            "max_length": tower.config.max_position_embeddings,
        }
        tower.to(device)
        log.info(f"Reading {len(missing):,} words with the text tower of {name}")
        starts = range(0, len(missing), AT_ONCE)
        for start in progress(starts, "words", "batch"):
            batch = missing[start : start + AT_ONCE]
            ids = tokeniser(batch, return_tensors="pt", **padding).input_ids
            store.add([keys[prompt] for prompt in batch], tower(ids.to(device)).pooler_output.cpu().numpy())
    return torch.from_numpy(np.array([store.get(keys[prompt]) for prompt in prompts], np.float32))
