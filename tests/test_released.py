"""Programs written against a release keep working.

A line of fixtures/names-VERSION.txt has a module of that release and its public names. A function comes with its
parameters, of which those after a star are given by name. A name that ends in a colon is a field or an attribute.
"""

import importlib
import inspect
import pkgutil

import pytest
from support import ROOT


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
    assert not faults, "\n".join(map(str, faults.items()))
