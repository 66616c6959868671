"""The public API: its types, its keywords, and the paths of earlier releases."""

import ast
import importlib
import inspect
import typing

import pytest
import torch
from support import CAPTIONS, ROOT, annotations, tiny_model

import caption
from caption.cli.parser import build_parser
from caption.config.keywords import Search
from caption.config.settings import SearchSettings

CALLS = {"data": "read_dataset", "eval": "evaluate"}
PRINTING = {"help", "json", "dump", "maps", "plugin"}


def test_a_type_checker_sees_every_public_name_at_its_real_home():
    tree = ast.parse((ROOT / "caption/__init__.py").read_text())
    (block,) = (
        node for node in tree.body if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    )
    seen = {name.asname: node.module for node in block.body for name in node.names}
    assert sorted(seen) == caption.__all__
    for name, module in seen.items():
        assert getattr(caption, name) is getattr(importlib.import_module(module), name)


def test_every_flag_is_a_keyword():
    assert list(Search.__annotations__) == SearchSettings.names()
    for command, parser in build_parser()._subparsers._group_actions[0].choices.items():
        keywords = set()
        for name, one in inspect.signature(getattr(caption, CALLS.get(command, command))).parameters.items():
            if one.kind != one.VAR_KEYWORD:
                keywords.add(name)
            elif one.annotation is typing.Any:
                keywords.update(caption.Settings.names())
            else:
                keywords.update(typing.get_args(one.annotation)[0].__annotations__)
        assert {action.dest for action in parser._actions} - PRINTING <= keywords, command


def test_the_reading_keywords_reach_the_reader(runs, scenes, tmp_path):
    rows = [f"images/test-0000{n}.png,a red kůň,other words" for n in range(2)]
    (tmp_path / "test.csv").write_bytes("\n".join(["a,b,caption", *rows]).encode("cp1250"))
    reading = {"images": scenes, "image_column": "a", "caption_column": "b", "encoding": "cp1250"}
    result = caption.evaluate(runs["soft"], tmp_path / "test.csv", meteor=False, **reading)
    assert result.examples[0].captions == ("a red kůň",)


def test_every_module_of_the_first_release_still_imports():
    for name in (ROOT / "tests/fixtures/modules-0.1.0.txt").read_text().split():
        assert importlib.import_module(name)
    assert importlib.import_module("caption.model.saved") is importlib.import_module(
        "caption.inference.saved"
    )
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("caption.model.never")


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
