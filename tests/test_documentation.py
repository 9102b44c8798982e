"""Every example in the docstrings, the README, the manual and the commands' help runs,
and a command prints what the page shows.
"""

import doctest
import importlib
import io
import re
import shlex
import textwrap
from contextlib import redirect_stdout
from pathlib import Path

import jax
import pytest
import typer

import jaxpg
from jaxpg import cli
from jaxpg._xla.promotion import with_promotion
from tests.support import ROOT

SOURCES = sorted((ROOT / "jaxpg").rglob("*.py"))
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PROGRAM = typer.main.get_command(cli.app)
MOST_STATES = 2000
SHELLS = ("console", "sh")
DATA = ("", "text", "csv", "tsv", "json", "toml", "math")


def read(path):
    return path.read_text(encoding="utf-8")


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


@pytest.mark.slow
@pytest.mark.parametrize("path", [x for x in SOURCES if ">>>" in read(x)], ids=module_name)
def test_docstrings(path, tmp_path, monkeypatch):
    """The count shows that doctest found them all, though it looks past some decorators."""
    monkeypatch.chdir(tmp_path)
    names = {"jax": jax, "jnp": jax.numpy, "jaxpg": jaxpg} | vars(jaxpg)
    found = doctest.testmod(importlib.import_module(module_name(path)), extraglobs=names)
    assert not found.failed and "+SKIP" not in read(path)
    assert found.attempted == len(re.findall(r"^ *>>> ", read(path), re.MULTILINE))


def blocks(page):
    found = re.findall(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```", read(page), re.DOTALL | re.MULTILINE)
    return [(language, textwrap.dedent(text)) for _, language, text in found]


def commands(text):
    """The words of each, and the lines that follow it up to the next prompt, if it has a prompt."""
    pattern = r"^(?:(\$ )| *)jaxpg (\w.*)\n?((?(1)(?:(?!\$ ).*\n)*))"
    found = re.findall(pattern, text.replace("\\\n", " "), re.MULTILINE)
    return [(shlex.split(line, comments=True), shown) for _, line, shown in found]


def write_tables(page):
    """A block of CSV is the file that the text last named."""
    pattern = r"`(\w+\.csv)`(?:(?!`\w+\.csv`).)*?```csv\n(.*?)```"
    for name, text in re.findall(pattern, read(page), re.DOTALL):
        Path(name).write_text(text, encoding="utf-8")


def run(words, shown):
    """Sizes are cut. A command that needs other hosts or the reader's own file is only parsed."""
    name, *flags = words
    with PROGRAM.commands[name].make_context(name, flags) as context:
        given = context.params
    model = Path(given["model"] or "")
    if given.get("coordinator") or (model.suffix and not model.exists()):
        assert not shown, "nothing would check this output"
        return
    smaller = ["--batch", "8"] * (name == "verify")
    smaller += ["--states", str(MOST_STATES)] * ((given["states"] or 0) > MOST_STATES)
    with redirect_stdout(io.StringIO()) as output:
        assert cli.main(words + smaller) == 0, words
    printed = output.getvalue()
    assert printed and not re.search(r"\bnan\b", printed, re.IGNORECASE), printed
    assert doctest.OutputChecker().check_output(shown or "...", printed, doctest.ELLIPSIS), printed


def as_case(page):
    marks = [] if page.name in ("README.md", "migrating.md") else pytest.mark.slow
    return pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", list(map(as_case, filter(blocks, PAGES))))
@with_promotion  # as users run them
def test_pages(page, tmp_path, monkeypatch, request):
    """A page's blocks share their names and files, and state what they claim as assertions."""
    request.addfinalizer(lambda: jax.config.update("jax_enable_x64", True))
    jax.config.update("jax_enable_x64", False)  # as for a reader
    monkeypatch.chdir(tmp_path)
    assert 2 * len(blocks(page)) == read(page).count("```")
    write_tables(page)
    names = {}
    for language, text in blocks(page):
        if language == "python":
            exec(compile(text, page.name, "exec"), names)
        elif language in SHELLS:
            for words, shown in commands(text):
                run(words, shown)
        else:
            assert language in DATA and ">>>" not in text, "nothing would run this block"


def test_every_link_leads_somewhere():
    for page in [*PAGES, ROOT / "CHANGELOG.md", ROOT / "notebooks/README.md"]:
        for file, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", read(page)):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            titles = re.findall(r"^#+ (.*)", read(target).lower(), re.MULTILINE) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
            assert not anchor or anchor in anchors, (page.name, file, anchor)


def test_the_manual_lists_every_public_name_and_page():
    reference, readme = read(ROOT / "docs/reference.md"), read(PAGES[0])
    assert not [x for x in jaxpg.__all__ if not re.search(rf"`(jaxpg\.)?{x}[`(]", reference)]
    assert not [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme]


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["jaxpg", *PROGRAM.commands])
def test_help(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tables(ROOT / "docs/command-line.md")
    examples = commands(PROGRAM.epilog if name == "jaxpg" else PROGRAM.commands[name].help)
    assert examples
    for words, shown in examples:
        run(words, shown)
