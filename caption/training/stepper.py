"""One update of the weights, and the state that it carries from step to step."""

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from caption import ranks
from caption.config import Settings
from caption.devices import autocast
from caption.training.batches import Batch
from caption.training.objective import Measures, Objective


def schedule(settings: Settings, step: int, steps: int) -> float:
    """The learning rate, as a share of its peak."""
    rising = int(settings.warmup * steps)
    if step < rising:
        return (step + 1) / rising
    done = (step - rising) / max(1, steps - rising)
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[
        settings.schedule
    ]


class Stepper:
    def __init__(self, objective: Objective, learning_rate: float, steps: int) -> None:
        self.objective, self.steps = objective, steps
        self.settings, self.device = objective.settings, objective.model.device
        self.weights = {name: one for name, one in objective.named_parameters() if one.requires_grad}
        self.optimiser = self._optimiser(learning_rate)
        self.averaged = {
            name: one.detach().clone() for name, one in self.weights.items() if self.settings.average
        }
        self.policy = [one for name, one in self.weights.items() if ".attention." in name]
        self._last_gradient: Tensor | None = None
        self.module: nn.Module = objective
        if ranks.world() > 1:
            self.module = DistributedDataParallel(
                objective, broadcast_buffers=False, find_unused_parameters=True
            )

    def _optimiser(self, learning_rate: float) -> torch.optim.Optimizer:
        settings = self.settings
        encoder_rate = settings.encoder_learning_rate * learning_rate / (settings.learning_rate or 1)
        groups: dict[tuple[float, float], list[Tensor]] = {}
        for name, weight in self.weights.items():
            peak = encoder_rate if name.startswith("model.encoder.") else learning_rate
            groups.setdefault((peak, settings.weight_decay * (weight.dim() > 1)), []).append(weight)
        options = [
            {"params": own, "peak": peak, "weight_decay": decay} for (peak, decay), own in groups.items()
        ]
        if settings.optimiser == "rmsprop":
            return torch.optim.RMSprop(options, alpha=0.95, foreach=True)
        return torch.optim.AdamW(options, fused=self.device.type in ("cpu", "cuda", "mps"))

    def __call__(self, batch: Batch, step: int) -> Measures:
        """Take the step of this number, counted from the start of the phase."""
        settings = self.settings
        self.objective.train()
        with autocast(self.device, settings.precision):
            loss, measures = self.module(batch, step / self.steps)
        self.optimiser.zero_grad()
        (loss * ranks.world()).backward()  # DistributedDataParallel averages; the weights already sum to one
        for weight in self.weights.values():  # the fused optimiser reads gradients by the weights' layout
            if weight.grad is not None and weight.grad.stride() != weight.stride():
                weight.grad = torch.empty_like(weight).copy_(weight.grad)
        measures |= self._gradient_noise()
        norm = nn.utils.clip_grad_norm_(self.weights.values(), settings.clip or math.inf, foreach=None)
        measures["gradient_norm"] = (norm, torch.ones_like(norm))
        for group in self.optimiser.param_groups:
            group["lr"] = group["peak"] * schedule(settings, step, self.steps)
        self.optimiser.step()
        if self.averaged:
            with torch.no_grad():
                share = 1 - min(settings.average, step / (step + 9))
                torch._foreach_lerp_(list(self.averaged.values()), list(self.weights.values()), share)
        return measures

    def _gradient_noise(self) -> Measures:
        """Half the squared change of attention's gradient from one batch to the next: about its variance."""
        parts = [weight.grad.flatten() for weight in self.policy if weight.grad is not None]
        if not parts:
            return {}
        last, self._last_gradient = self._last_gradient, torch.cat(parts)
        if last is None:
            return {}
        variance = (last - self._last_gradient).square().sum() / 2
        return {"gradient_variance": (variance, torch.ones_like(variance))}

    @contextlib.contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Within the block the model holds the moving average of its weights, if one is kept."""

        def swap() -> None:
            for name, average in self.averaged.items():
                self.weights[name].data, self.averaged[name] = average, self.weights[name].data

        swap()
        try:
            yield
        finally:
            swap()

    def state(self) -> dict[str, Tensor]:
        tensors = {f"objective/{name}": value for name, value in self.objective.own_state().items()}
        tensors |= {f"average/{name}": value for name, value in self.averaged.items()}
        for name, weight in self.weights.items():
            tensors |= {
                f"optimiser/{name}/{key}": value for key, value in self.optimiser.state[weight].items()
            }
        return tensors

    def restore(self, tensors: dict[str, Tensor]) -> None:
        for key, value in tensors.items():
            kind, name, *rest = key.split("/")
            if kind == "objective":
                self.objective.own_state()[name].copy_(value)
            elif kind == "average":
                self.averaged[name].copy_(value)
            else:
                weight = self.weights[name]
                if value.dim() or rest[0] != "step":
                    value = torch.empty_like(weight).copy_(value)
                elif self.optimiser.defaults.get("fused"):
                    value = value.to(weight.device)
                self.optimiser.state[weight][rest[0]] = value
