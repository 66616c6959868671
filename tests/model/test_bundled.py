"""The models that come with the package. Their encoder is left random here, so that nothing is fetched."""

from dataclasses import replace

import pytest
import torch

from caption.inference.checkpoint import read_checkpoint
from caption.inference.saved import find_model, restore_model, stored_settings


@pytest.mark.parametrize("readout", ["soft", "hard"])
def test_a_bundled_model_is_a_small_decoder_that_writes_sentences(readout):
    path = find_model(f"flickr8k-{readout}")
    saved = read_checkpoint(path)
    assert path.stat().st_size <= 15e6
    assert all(name.startswith("decoder.") and one.dtype == torch.half for name, one in saved.tensors.items())
    settings = stored_settings(saved)
    assert (settings.readout, settings.encoder, settings.pretrained) == (readout, "resnet50.a1_in1k", True)

    model = restore_model(saved, replace(settings, pretrained=False))
    features = torch.randn(1, *model.encoder.shape, generator=torch.Generator().manual_seed(0)).relu()
    best = model.search(features, model.search_settings())[0][0]
    assert not best.cut_off and len(best.ids) >= 4 and "a" in model.text(best).split()
