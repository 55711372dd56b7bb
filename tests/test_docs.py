"""The manual's examples run, it names the settings and options that exist, and its links lead somewhere."""

import re
import shlex
import shutil
import warnings
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import polytorch
from polytorch.cli import main
from polytorch.experiment.config import Config, load_config, read_values
from polytorch.experiment.sweep import load_sweep

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = "\n".join(page.read_text("utf-8") for page in PAGES)
FEW_ROWS = "data.synthetic.rows=2000"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def commands(page):
    """The arguments of each `polytorch` command. One that torchrun launches runs here as a single process."""
    lines = "".join(blocks(page, "(?:sh|bash)")).replace("\\\n", " ").splitlines()
    lines += re.findall(r"^\$ (.*)", "".join(blocks(page, "text")), re.MULTILINE)
    typed = [shlex.split(line.partition(" > ")[0], comments=True) for line in lines]
    return [words[words.index("polytorch") + 1 :] for words in typed if "polytorch" in words]


def pages_with(examples):
    return pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)


@pytest.fixture
def _beside_the_files_that_examples_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "configs", "configs")
    a, b, noise = np.random.default_rng(0).uniform(1, 2, (3, 300))
    plant = pd.DataFrame({"AT": a, "V": b, "PE": a * b + noise})
    plant.to_csv("plant.csv", index=False)
    plant[["AT", "V"]].quantile([0.4, 0.6]).to_csv("new.csv", index=False)
    days = [date(2024, 1, 1) + timedelta(day) for day in range(300)]
    air = pd.DataFrame({"date": days, "temperature": a, "benzene": np.where(b < 1.1, -200, a**2 + noise)})
    air.to_csv("air.csv", index=False)


def shrunk(arguments):
    """The same command on few rows, once its config has been checked at full size."""
    command, *rest = arguments
    if command not in ("train", "compare"):
        return arguments
    file, *overrides = (word for word in rest if not word.startswith("--"))
    config = (
        load_config(file, overrides) if command == "train" else load_sweep(file, overrides).trials[0].config
    )
    return [*arguments, *[FEW_ROWS] * bool(config.data.synthetic), *["repeats=1"] * (command == "compare")]


@pages_with(lambda page: blocks(page, "python"))
def test_python_examples_run_without_a_warning(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    with warnings.catch_warnings():
        for example in blocks(page, "python"):
            exec(compile(example, page.name, "exec"), names)
    assert names["polytorch"] is polytorch


@pages_with(commands)
@pytest.mark.usefixtures("_beside_the_files_that_examples_name")
@pytest.mark.filterwarnings("ignore:.*has finished already")  # nothing here interrupts the run to resume
def test_commands_run_in_order(page, capsys):
    if ["init"] not in commands(page):
        shutil.copy("configs/quickstart.yaml", "config.yaml")
    for arguments in commands(page):
        status = main(shrunk(arguments))
        printed = capsys.readouterr()
        assert status == 0, (arguments, printed.err)
        assert printed.out


@pages_with(lambda page: blocks(page, "yaml"))
@pytest.mark.usefixtures("_beside_the_files_that_examples_name")
def test_yaml_examples_train(page):
    for example in blocks(page, "yaml"):
        lacks_data = not re.search("^data:", example, re.MULTILINE)
        Path("example.yaml").write_text(example + "data: {synthetic: {}}\n" * lacks_data, "utf-8")
        command = "compare" if "sweep" in read_values("example.yaml") else "train"
        assert main(shrunk([command, "example.yaml"])) == 0, example


def test_options_that_the_manual_gives_a_command_are_in_its_help(capsys):
    usages = re.findall(r"\bpolytorch (train|fit|predict|compare|export|init)\b([^`\n]*)", MANUAL)
    for command in sorted({command for command, _ in usages}):
        assert main([command, "--help"]) == 0
        given = {word for name, rest in usages if name == command for word in re.findall(r"--[\w-]+", rest)}
        assert given <= set(re.findall(r"--[\w-]+", capsys.readouterr().out)), command


def test_the_manual_names_every_setting():
    assert [
        key for key in Config.dotted_keys() if not re.search(rf"[`. {{]{key.split('.')[-1]}[`:]", MANUAL)
    ] == []


def test_the_scripts_and_configs_that_the_manual_names_exist():
    paths = re.findall(r"\b(?:scripts|configs|tests)/[\w/.-]*\w", MANUAL)
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        destination = page.parent / target if target else page
        assert destination.exists(), target
        assert not anchor or anchor in anchors(destination), f"{target}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
