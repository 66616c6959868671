"""Programs written against a release keep working.

A line of fixtures/names-VERSION.txt has a module of that release and its public names. A function comes with its
parameters, of which those after a star are given by name. A name that ends in a colon is a field or an attribute.
"""

import importlib
import inspect
import pkgutil
from dataclasses import replace

import pytest
import torch
from support import CAPTIONS, ROOT, annotations, batch_for, loss_and_gradients, tiny_model

import caption
from caption.cli.parser import build_parser
from caption.config.registry import TABLES
from caption.config.request import resolve

# Members of 0.1.0's classes that 0.2.0 took away or gave another meaning. docs/architecture.md names them.
CHANGED = (
    *("Decoder.", "State.", "Objective.", "Readout.keys", "Mean.keys", "Soft.keys", "Reinforce.forward"),
    *("Words.split", "Glimpse.join", "Member.words", "Backbone.stages", "ObjectiveSettings.dropout"),
)


def fault(module, entry):
    name, called, parameters = entry.rstrip(":)").partition("(")
    try:
        found = pkgutil.resolve_name(f"{module}:{name}")
    except AttributeError:
        owner, _, field = name.rpartition(".")
        classes = getattr(getattr(importlib.import_module(module), owner, None), "__mro__", ())
        return "" if any(field in inspect.get_annotations(one) for one in classes) else "is gone"
    if not (called and callable(found)):
        return "is no function" * bool(called)
    placed, _, named = (part.split(",") for part in parameters.partition("*"))
    placed, named = list(filter(None, placed)), dict.fromkeys(filter(None, named))
    signature = inspect.signature(found, follow_wrapped=not hasattr(found, "renamed"))
    bound = ["self"] * ("." in name and next(iter(signature.parameters), "") in ("self", "decoder"))
    try:
        signature.bind(*bound, *placed, **named)
        signature.bind(*bound, **dict.fromkeys(placed), **named)
    except TypeError as error:
        return str(error)
    return ""


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_every_public_name_is_there_and_takes_its_arguments(release):
    faults = {}
    for line in (ROOT / f"tests/fixtures/names-{release}.txt").read_text().splitlines():
        module, *entries = line.split()
        importlib.import_module(module)
        faults |= {f"{module} {entry}": cause for entry in entries if (cause := fault(module, entry))}
    assert not {
        entry for entry in faults if release != "0.1.0" or not entry.split()[1].startswith(CHANGED)
    }, "\n".join(map(str, faults.items()))


def test_a_loop_written_against_the_first_release():
    from caption.model.forcing import Captions, force
    from caption.model.scores import SCORES
    from caption.training.likelihood import plain

    from caption.config import Settings, flag
    from caption.model.decoders import DECODERS, READOUTS

    assert Settings is caption.Settings and flag("a_b") == "--a-b"
    assert (
        "luong" in DECODERS
        and issubclass(SCORES["dot"], caption.Score)
        and READOUTS["hard"].__name__ == "Hard"
    )
    model, packed = tiny_model(readout="hard"), Captions.pack(CAPTIONS)
    ops = model.ops()
    outputs, seen = force(model.decoder, *model.decoder.start(annotations(), ops, "expectation"), packed)
    logits = model.decoder.logits(outputs, ops, dropout=False)
    right = torch.nn.functional.cross_entropy(logits, packed.targets, reduction="none")
    torch.testing.assert_close((plain(logits, packed.targets, 0)[0], seen.used), (right, seen.weights))


def test_a_module_that_moved_whole_is_the_same_module_and_no_other_is_made_up():
    assert importlib.import_module("caption.model.saved") is importlib.import_module(
        "caption.inference.saved"
    )
    assert caption.model.kernels.tuned.TunedOps is caption.fast.tuned.TunedBackend
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("caption.model.never")


@pytest.mark.parametrize("tuned", [True, False])
def test_parts_written_against_the_second_release_give_the_built_in_loss(tuned, monkeypatch):
    from caption.model.attention.scores import Concat
    from caption.model.records import Memory

    from caption.model.attention.hard import Reinforce
    from caption.model.decoders.bahdanau import Bahdanau

    called = set()

    class Score(Concat):
        def forward(self, query, memory, rows):
            return memory.ops.additive(self.query(query), memory.keys, self.vector, rows)

    class Estimator(Reinforce):
        def forward(self, lesson):
            assert lesson.done == 0 and lesson.batch.captions.going is None
            return super().forward(replace(lesson, seen=replace(lesson.seen, query=lesson.seen.query + 1)))

    class Decoder(Bahdanau):
        def start(self, annotations):
            one, state = super().start(annotations)
            return Memory(annotations, one.values, one.keys, one.extras, one.ops, "argmax", None), state

        def force(self, memory, state, captions, own_words=0.0):
            return super().force(memory, state, captions, own_words=own_words)

        def output_layers(self, output):
            called.add("output_layers")
            return super().output_layers(output)

    for part in (Score, Estimator, Decoder):
        monkeypatch.setitem(TABLES[part.kind].added, "old", part)
    both = ({}, dict.fromkeys(("score", "estimator", "decoder"), "old"))
    models = [tiny_model(readout="hard", tuned=tuned, **own) for own in both]
    torch.testing.assert_close(*(loss_and_gradients(model, batch_for(model)) for model in models))
    assert called


def test_flags_and_keywords_keep_their_earlier_names():
    train = ["train", "--data", "d", "--out", "o"]
    old, new = (
        vars(build_parser().parse_args([*train, first, "0.5", second, "0.2"]))
        for first, second in (("--average", "--coverage"), ("--ema-decay", "--doubly-stochastic"))
    )
    assert old == new and (old["average"], old["coverage"]) == (0.5, 0.2)
    assert resolve(changes={"ema_decay": 0.5}) == resolve(changes={"average": 0.5}) != resolve()
    with pytest.raises(caption.CaptionError, match="one setting"):
        resolve(changes={"ema_decay": 0.5, "average": 0.1})
