import pytest

import finetune
from finetune import cli
from finetune.errors import UserError
from finetune.runtime import libraries


@pytest.fixture
def installed(monkeypatch):
    versions = dict(libraries.OLDEST)
    monkeypatch.setattr(libraries, "_installed", versions.get)
    return versions


def test_every_way_in_names_all_that_is_too_old_in_one_message(installed, capsys):
    installed |= {"torch": "2.9.1+cu126", "transformers": "4.57.1"}
    message = "torch 2.10 or later, not 2.9.1+cu126; transformers 5.0 or later, not 4.57.1. Run `pip install"
    for call in (lambda: finetune.load("run"), lambda: finetune.predict("run", "a.csv"), lambda: finetune.Scorer):
        with pytest.raises(UserError) as error:
            call()
        assert message in str(error.value)
    assert cli.main(["predict", "run=run"]) == 1
    assert message in capsys.readouterr().err
    assert cli.main(["predict", "--help"]) == 0


@pytest.mark.parametrize("version", ["2.10.0", "2.10.0a0+b558c98.nv25.11", "2.100", "10.0", None])
def test_the_floor_and_later_pass_and_what_is_absent_is_left_to_its_import(installed, version):
    installed["torch"] = version
    libraries.require_libraries()


def test_an_old_peft_stops_only_an_adapter(installed, engine):
    installed["peft"] = "0.14.0"
    libraries.require_libraries()
    with pytest.raises(UserError, match=r"peft 0\.19 or later, not 0\.14\.0"):
        engine("adapter=lora")
