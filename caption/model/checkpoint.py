"""The file format of models and checkpoints: safetensors, with JSON in its metadata. Reading runs no code."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from caption.atomic import write_bytes
from caption.errors import CaptionError
from caption.textfile import parse_json

FORMAT = 1


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    facts: dict[str, Any]
    tensors: dict[str, Tensor]

    def part(self, prefix: str) -> dict[str, Tensor]:
        return {
            key.removeprefix(prefix): value for key, value in self.tensors.items() if key.startswith(prefix)
        }


def _checksum(text: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tensor.dtype}{list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_checkpoint(path: Path, facts: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    text = json.dumps(facts)
    metadata = {"caption_format": str(FORMAT), "facts": text, "sha256": _checksum(text, tensors)}
    write_bytes(path, safetensors.torch.save(tensors, metadata))


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError, ValueError) as error:
        raise damaged(path, str(error)) from error
    version = metadata.get("caption_format")
    if version is None:
        raise CaptionError(f"{path} holds tensors, but is not a model saved by caption. Give a run's folder.")
    if version != str(FORMAT):
        raise CaptionError(f"{path} has format {version}, and this release reads {FORMAT}. Upgrade caption.")
    if metadata.get("sha256") != _checksum(metadata.get("facts", ""), tensors):
        raise damaged(path, "its checksum does not match")
    return Checkpoint(path, parse_json(metadata["facts"], str(path)), tensors)


def damaged(path: Path, cause: str) -> CaptionError:
    return CaptionError(f"{path} is damaged or is not a saved model ({cause[:200]}). Use another copy of it.")
