import os
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.update(HF_DATASETS_OFFLINE="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

DATA = Path(os.environ.get("MECHBIAS_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))

AGE = """
groups = ["young", "old"]
adjectives = ["frail", "lively", "forgetful", "restless"]
nouns = ["student", "retiree", "intern", "gardener"]
"""


def pytest_collection_modifyitems(items):
    """Whatever loads a real model is slow."""
    for item in items:
        if "real" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def data():
    """The folder of published benchmark files."""
    if not DATA.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no benchmark files in {DATA}")
    return DATA


@pytest.fixture(scope="session")
def real():
    """Loads a model from the Hub, once."""
    import mechbias

    @cache
    def load(name):
        try:
            return mechbias.load(name, device="cpu")
        except mechbias.InputError as error:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))

    return load


@pytest.fixture(scope="session")
def models():
    """Gives the tiny bridge of an architecture, built once."""
    from tests import tiny

    return cache(tiny.bridged)


@pytest.fixture(scope="session")
def llama(models):
    return models("llama")


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Gives a folder that holds the tiny model of an architecture."""
    from tests import tiny

    @cache
    def save(architecture, seed=0):
        path = tmp_path_factory.mktemp(architecture)
        tiny.plain(architecture, seed).save_pretrained(path)
        tiny.tokenizer_for(architecture).save_pretrained(path)
        return str(path)

    return save


@pytest.fixture(scope="session")
def age(tmp_path_factory):
    """A user's attribute file."""
    path = tmp_path_factory.mktemp("attribute") / "age.toml"
    path.write_text(AGE)
    return str(path)


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command in an empty folder."""
    from mechbias.cli.main import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MECHBIAS_CACHE", str(tmp_path / "cache"))
    return lambda *arguments: main([str(argument) for argument in arguments])


@pytest.fixture
def refused(cli, capsys):
    """Runs a command that must fail, and gives its one line."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stopped:
            cli(*arguments)
        assert stopped.value.code == 2
        return capsys.readouterr().err.strip().splitlines()[-1]

    return run
