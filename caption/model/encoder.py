"""Pixels to annotation vectors. B images, a grid of R rows and C columns, D channels."""

import hashlib
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from caption.config import EncoderSettings
from caption.data.transform import Transform
from caption.devices import autocast, uses_bfloat16
from caption.errors import CaptionError
from caption.model.backbones import Statistics, build_backbone

PIXEL_VERSION = 1  # part of the cache's key: raise it when the loader or the transform gives other pixels
HALF_MAX = torch.finfo(torch.float16).max


class Encoder(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, settings: EncoderSettings, fetch: bool = True) -> None:
        super().__init__()
        self.settings = settings
        self.transform = Transform(settings.image_size, settings.fit)
        self.backbone = build_backbone(settings, fetch and settings.pretrained)
        self.backbone.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.normalise_with(self.backbone.mean, self.backbone.std)
        self.eval().requires_grad_(False)
        self.shape = self._measure()  # R, C, D

    def normalise_with(self, mean: Statistics, std: Statistics) -> None:
        self.statistics = (tuple(mean), tuple(std))
        self.register_buffer("mean", 255 * torch.tensor(mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(std).view(3, 1, 1), persistent=False)

    def _measure(self) -> tuple[int, int, int]:
        name, size, grid = self.settings.encoder, self.settings.image_size, self.settings.grid
        try:
            channels, rows, columns = self.backbone(torch.zeros(1, 3, size, size)).shape[1:]
        except (RuntimeError, AssertionError, ValueError) as error:
            raise CaptionError(f"{name} cannot take --image-size {size}: {error}") from error
        if grid > min(rows, columns):
            raise CaptionError(
                f"--grid {grid} is finer than the {rows}x{columns} map of {name}, and features are never "
                "upsampled. Take an earlier --stage or a larger --image-size."
            )
        return (grid or rows, grid or columns, channels)

    def train(self, mode: bool = True) -> Self:
        """Always in evaluation mode, so that BatchNorm's statistics never move."""
        return super().train(False)

    def unfreeze(self, stages: int) -> None:
        """Let the last `stages` stages learn."""
        if not stages:
            return
        self.backbone.fetched = False
        modules = list(self.backbone.modules())
        if stages < len(self.backbone.stages):
            last_frozen = list(self.backbone.stages[-stages - 1].modules())[-1]
            modules = modules[modules.index(last_frozen) + 1 :]
        for module in modules:
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad_(True)

    def forward(self, pixels: Tensor) -> Tensor:
        """Bytes [B, 3, S, S] to annotations [B, R, C, D]."""
        pixels = ((pixels - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        features = self.backbone(pixels)
        if self.settings.grid:
            features = functional.adaptive_avg_pool2d(features, self.settings.grid)
        return features.permute(0, 2, 3, 1)

    @torch.no_grad()
    def extract(self, pixels: Tensor) -> Tensor:
        """Annotations as the cache holds them, so that captioning and evaluation see the same."""
        with autocast(self.mean.device, self.settings.encoder_precision):
            features = self(pixels.to(self.mean.device))
        return features.float().clamp(-HALF_MAX, HALF_MAX).half().contiguous()

    def fingerprint(self) -> str:
        """A digest of all that decides the features: weights, transform and settings."""
        s = self.settings
        low = uses_bfloat16(self.mean.device, s.encoder_precision)
        recipe = (
            PIXEL_VERSION,
            s.encoder,
            s.stage,
            self.transform.size,
            s.fit,
            self.shape,
            self.statistics,
            low,
        )
        digest = hashlib.sha256(repr(recipe).encode())
        for tensor in self.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy())
        return digest.hexdigest()[:24]
