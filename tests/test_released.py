"""Programs written against a release keep working.

A line of fixtures/names-VERSION.txt has a module of that release and its public names. A function comes with its
parameters, of which those after a star are given by name. A name that ends in a colon is a field or an attribute.
"""

import importlib
import inspect
import pkgutil

import pytest
import torch
from support import CAPTIONS, ROOT, annotations, tiny_model

import caption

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
    bound = ["self"] * (next(iter(signature.parameters), "") == "self")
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
