import re
import runpy
import shlex
from pathlib import Path

import pytest
from typer.main import get_command

from ncp.launch.cli import app
from ncp.launch.schema import split_key

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def test_the_reference_is_that_of_the_schema():
    written = runpy.run_path(ROOT / "docs/write_reference.py")["reference"]()
    assert (ROOT / "docs/reference.md").read_text(encoding="utf-8") == written, "run `make docs`"


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


@each_page
def test_commands_use_options_and_keys_that_exist(page):
    commands = get_command(app).commands
    for line in re.findall(r"^ *ncp ([a-z].*)", page.read_text(encoding="utf-8").replace("\\\n", " "), re.M):
        name, *words = shlex.split(line, comments=True)
        options = {option for each in commands[name].params for option in (*each.opts, *each.secondary_opts)}
        assert {re.split(r"[=\]]", word)[0] for word in words if word.startswith("--")} <= {"--help", *options}, line
        for word in words:
            if key := re.match(r"([a-z_]+(?:\.\w+)+)=", word):
                split_key(key[1])
