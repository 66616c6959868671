"""The loss of a batch under the true captions, for every kind of attention.

    -log p(y | s, a) + coverage * sum_i (1 - sum_t alpha_ti)^2 + REINFORCE - entropy_weight * H[s]

summed over each caption's real words and averaged over captions.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from caption.data.transform import augment
from caption.model.captioner import Captioner
from caption.model.forcing import force
from caption.model.ops import PLAIN, Ops, TunedOps
from caption.model.records import Memory, State
from caption.training import likelihood
from caption.training.batches import Batch
from caption.training.reinforce import Reinforce

Measures = dict[str, tuple[Tensor, Tensor]]  # each a sum and a count


class Objective(nn.Module):
    def __init__(self, model: Captioner) -> None:
        super().__init__()
        self.model, self.settings = model, model.settings

    def ops(self) -> Ops:
        return TunedOps(self.settings.compile) if self.settings.tuned else PLAIN

    def annotations(self, batch: Batch) -> Tensor:
        if not self.settings.finetune:
            return batch.inputs
        return self.model.encoder(augment(batch.inputs) if self.settings.augment else batch.inputs)

    def cross_entropy(self, logits: Tensor, targets: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
        return (likelihood.tuned if self.settings.tuned else likelihood.plain)(logits, targets, smoothing)

    def own_state(self) -> dict[str, Tensor]:
        """What a checkpoint must hold beside the model."""
        return {name: value for name, value in self.state_dict().items() if not name.startswith("model.")}

    def forward(self, batch: Batch, done: float = 0.0) -> tuple[Tensor, Measures]:
        """`done` is the share of this phase's steps that are behind us."""
        raise NotImplementedError


class Likelihood(Objective):
    def __init__(self, model: Captioner) -> None:
        super().__init__(model)
        chooses = model.decoder.attention.stochastic
        relaxed = self.settings.estimator == "gumbel" and self.settings.readout == "hard"
        self.reinforce = Reinforce(self.settings) if chooses and not relaxed else None

    def forward(self, batch: Batch, done: float = 0.0) -> tuple[Tensor, Measures]:
        settings, decoder, captions, ops = self.settings, self.model.decoder, batch.captions, self.ops()
        memory, state = decoder.start(self.annotations(batch), ops, "sample", batch.sampled)
        outputs, seen = force(decoder, memory, state, captions, settings.scheduled_sampling * done)
        losses, log_probs = self.cross_entropy(
            decoder.logits(outputs, ops), captions.targets, settings.label_smoothing
        )
        loss = losses.sum()
        measures: Measures = {"loss": (-log_probs.sum(), log_probs.new_full((), len(log_probs)))}
        if settings.coverage:
            loss = loss + settings.coverage * ((1 - captions.padded(seen.weights).sum(0)) ** 2).sum()
        if decoder.attention.stochastic:
            loss = loss - settings.entropy_weight * (1 - done * settings.anneal) * seen.entropy.sum()
        if self.reinforce is not None:
            if settings.control == "expectation":
                log_probs = self._gains(batch, outputs, memory, state)
            sampled = batch.sampled[captions.rows.image]
            term, more = self.reinforce(log_probs, sampled, seen, captions, batch.weight > 0)
            loss, measures = loss + term, measures | more
        return loss * batch.weight, measures

    @torch.no_grad()
    def _gains(self, batch: Batch, outputs: Tensor, memory: Memory, state: State) -> Tensor:
        """How much likelier each word is than under a pass with the expectation.

        Both are scored without the output's dropout, whose noise would drown the difference.
        """
        gains = outputs.new_zeros(len(outputs))
        if batch.control is None:
            return gains
        decoder, (captions, places) = self.model.decoder, batch.control
        expected, _ = force(decoder, replace(memory, mode="expectation", sampled=None), state, captions)
        both = decoder.logits(torch.cat([outputs[places], expected]), memory.ops, dropout=False)
        chosen, usual = likelihood.plain(both, captions.targets.repeat(2), 0)[1].chunk(2)
        return gains.index_copy_(0, places, chosen - usual)
