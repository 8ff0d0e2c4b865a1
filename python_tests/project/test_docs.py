"""The examples of README.md and docs/ run and print what is shown, and their links resolve."""

import inspect
import re
import runpy
import shlex
import shutil
import tomllib
from pathlib import Path

import pandas as pd
import pytest
import typer

import lagkernels
from lagkernels import data
from lagkernels.cli import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
SIGNATURE = re.compile(r"^(\w+)(\(.*, \*, .*\))$", re.MULTILINE)
# The table of `reproduce` is not matched, since it shows the machine and its timings.
COMMAND_WITH_OUTPUT = re.compile(r"```sh\nlagkernels (?!reproduce)(.*)\n```\n\n```text\n([^`]*)```")
DECIMAL = re.compile(r"-?\d+\.\d+")


def read_text(path):
    return path.read_text(encoding="utf-8")


def find_blocks(page, language):
    """Each is padded with its preceding lines, so that an error has the page's line number."""
    blocks = (block for block in BLOCK.finditer(read_text(page)) if block[1] == language)
    return ["\n" * block.string.count("\n", 0, block.start(2)) + block[2] for block in blocks]


def parametrize_pages(language=None, containing=""):
    def has_block(page):
        return not language or any(containing in block for block in find_blocks(page, language))

    return pytest.mark.parametrize("page", list(filter(has_block, PAGES)), ids=lambda p: p.name)


@pytest.fixture
def _example_files(tmp_path, monkeypatch):
    """This ETTh1 has daily rows, so that the ett split's 20 months are few."""
    monkeypatch.chdir(tmp_path)
    for directory in ".", "docs/examples":
        shutil.copytree(ROOT / "docs/examples", directory, dirs_exist_ok=True)
    index = pd.date_range("2020-01-01", periods=960, name="date")
    data.generated(960, 2).set_axis(index).to_csv("ETTh1.csv.gz")


def run_block(page, block, namespace):
    exec(compile(block, page, "exec"), namespace)


@parametrize_pages("python")
@pytest.mark.usefixtures("_example_files")
def test_python_examples_run_in_order(page):
    namespace = {}
    for block in find_blocks(page, "python"):
        if signatures := SIGNATURE.findall(block):
            for name, documented in signatures:
                actual = inspect.signature(getattr(lagkernels, name))
                plain = [p.replace(annotation=p.empty) for p in actual.parameters.values()]
                assert documented == str(inspect.Signature(plain))
        elif "neuralforecast" not in block and "sktime" not in block:
            run_block(page, block, namespace)


@parametrize_pages("python", "neuralforecast")
@pytest.mark.usefixtures("_example_files")
@pytest.mark.filterwarnings("ignore:::pytorch_lightning", "ignore:val_check_steps")
def test_neuralforecast_examples_run(page):
    pytest.importorskip("neuralforecast", reason="the neuralforecast extra is not installed")
    table = data.generated(300).reset_index(names="ds")
    frame = table.melt("ds", var_name="unique_id", value_name="y")
    for block in find_blocks(page, "python"):
        if "neuralforecast" in block:
            run_block(page, re.sub(r"max_steps=\d+", "max_steps=2", block), {"frame": frame})


@parametrize_pages("python", "sktime")
def test_sktime_examples_run(page):
    pytest.importorskip("sktime", reason="the sktime extra is not installed")
    for block in find_blocks(page, "python"):
        if "sktime" in block:
            run_block(page, block, {})


@parametrize_pages("sh")
@pytest.mark.usefixtures("_example_files")
def test_shell_examples_name_existing_commands_and_options(page):
    commands = typer.main.get_command(app).commands
    makefile = read_text(ROOT / "Makefile")
    extras = tomllib.loads(read_text(ROOT / "pyproject.toml"))["project"]["optional-dependencies"]
    for line in "".join(find_blocks(page, "sh")).replace("\\\n", " ").splitlines():
        match shlex.split(re.sub(r"^torchrun .* -m ", "", line), comments=True):
            case ["lagkernels", name, *arguments]:
                commands[name].make_context(name, arguments)  # parses, and does not run
            case ["make", target, *settings]:
                assert f"\n{target}:" in makefile
                for setting in settings:
                    assert f"$({setting.partition('=')[0]})" in makefile
            case ["python", "-m", module, *_]:
                assert (ROOT / f"{module.replace('.', '/')}.py").is_file()
            case ["python", script, *_] if "/" in script:
                assert (ROOT / script).is_file()
            case ["pip", "install", *_]:
                assert set(re.findall(r"\[(\w+)]", line)) <= set(extras)


def split_numbers(line):
    """Return the line without its decimals, and those decimals, apart from a duration."""
    # The padding of a table depends on the widths of its numbers.
    line = " ".join(re.sub(r"\b[\d.]+ s\b", "", line).split())
    return DECIMAL.sub("#", line), list(map(float, DECIMAL.findall(line)))


@pytest.mark.parametrize(
    ("command", "documented"),
    [
        pytest.param(*match, id=f"{page.name}-{index}")
        for page in PAGES
        for index, match in enumerate(COMMAND_WITH_OUTPUT.findall(read_text(page)))
    ],
)
@pytest.mark.usefixtures("_example_files")
def test_command_prints_the_documented_output(command, documented, run_cli, request):
    if "ETTh1" in command:
        shutil.copy(request.getfixturevalue("data_directory") / "ETTh1.csv.gz", ".")
    if loaded := re.search(r"--load (\S+)", command):
        commands = (m[0] for page in PAGES for m in COMMAND_WITH_OUTPUT.findall(read_text(page)))
        saving_command = next(line for line in commands if f"--save {loaded[1]}" in line)
        assert run_cli(*shlex.split(saving_command, comments=True), "--device=cpu")[0] == 0
    exit_status, stdout, stderr = run_cli(*shlex.split(command, comments=True), "--device=cpu")
    assert exit_status == 0, stderr
    # Each documented line must occur, in order. "..." marks omitted ones.
    actual_lines = map(split_numbers, (stderr + stdout).splitlines())
    for line in documented.replace("...\n", "").splitlines():
        text, numbers = split_numbers(line)
        assert (text, pytest.approx(numbers, rel=0.01, abs=0.011)) in actual_lines, stderr + stdout


def test_api_page_matches_the_docstrings():
    expected = runpy.run_path(ROOT / "docs/generate_api.py")["generate_page"]()
    assert read_text(ROOT / "docs/api.md") == expected, "run `make docs`"


def find_anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", read_text(page)), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@parametrize_pages()
def test_links_resolve(page):
    prose = re.sub(r"`[^`]*`", "", BLOCK.sub("", read_text(page)))
    for path, anchor in re.findall(r"]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in find_anchors(target)
