import pytest

from caption import CaptionError
from caption.config.request import resolve


@pytest.mark.parametrize(
    "text", ['{"Epochs": 1, "preset": "hard", "seed": 4}', 'preset = "hard"\r\nepochs = 1\r\nseed = 4']
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_flags_win_over_the_file_and_the_file_over_the_preset(text, encoding, tmp_path):
    (tmp_path / "settings").write_bytes(text.encode(encoding))
    settings = resolve(None, tmp_path / "settings", {"seed": 5})
    assert (settings.readout, settings.epochs, settings.seed) == ("hard", 1, 5)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text", ['{"Preset": "HARD", "Schedule": " Linear "}', 'preset = "Hard"\r\nschedule = "LINEAR"\r\n']
)
def test_a_file_is_read_in_any_letter_case(tmp_path, text, encoding):
    (tmp_path / "settings").write_bytes(text.encode(encoding))
    settings = resolve(config=tmp_path / "settings")
    assert (settings.readout, settings.schedule) == ("hard", "linear")


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "must hold"), (" \n", "must hold"), ("learning_rate = inf", "finite"), ("clip = nan", "finite")],
)
def test_an_empty_file_or_an_infinite_value_is_refused(tmp_path, text, cause):
    (tmp_path / "settings.toml").write_text(text)
    with pytest.raises(CaptionError, match=cause):
        resolve(config=tmp_path / "settings.toml")
