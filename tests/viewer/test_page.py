import re
from html.parser import HTMLParser
from importlib.resources import files
from pathlib import Path

import pytest
from click.testing import CliRunner

from client_sdk.viewer import save_html
from gateway_service.cli import main
from tests.viewer.batches import CONTROLS, MARKUP, many_episodes, with_text_everywhere


def tags_of(path):
    parser, tags = HTMLParser(), []
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(path.read_text("utf-8"))
    return tags


def show(*arguments):
    return CliRunner().invoke(main, ["show", *map(str, arguments)])


@pytest.fixture
def saved(tmp_path):
    many_episodes(3).save(tmp_path / "batch.jsonl")
    return tmp_path / "batch.jsonl"


@pytest.mark.parametrize("text", [MARKUP, CONTROLS])
def test_no_text_changes_the_markup_of_a_saved_page(tmp_path, text):
    save_html(with_text_everywhere("plain"), tmp_path / "plain.html")
    save_html(with_text_everywhere(text), tmp_path / "odd.html", title=text + "\udcff")
    assert tags_of(tmp_path / "odd.html") == tags_of(tmp_path / "plain.html")
    assert text.encode() not in (tmp_path / "odd.html").read_bytes()


def test_a_saved_page_may_load_nothing(tmp_path):
    save_html(many_episodes(3), tmp_path / "page.html")
    attributes = [attributes for _, attributes in tags_of(tmp_path / "page.html")]
    [policy] = [given["content"] for given in attributes if "http-equiv" in given]
    assert policy.startswith("default-src 'none';")
    assert not re.search(r"unsafe|connect-src|'self'|\*|http", re.sub(r"'sha256-\S+'", "", policy))
    assert {given[name] for given in attributes for name in ("src", "href") if name in given} == {"data:,"}


def test_each_script_imports_just_what_it_uses():
    """The page drops the imports, so no browser would notice a wrong one."""
    sources = (files("client_sdk.viewer") / "static").iterdir()
    scripts = {source.name: source.read_text("utf-8") for source in sources if source.name.endswith(".js")}
    exports = re.compile(r"^export (?:async )?\w+ (\w+)", re.MULTILINE)
    homes = {name: file for file, code in scripts.items() for name in exports.findall(code)}
    for file, code in scripts.items():
        imports = re.findall(r'^import \{([^}]+)\} from "\./(.+)";', code, re.MULTILINE)
        imported = {name: home for names, home in imports for name in re.findall(r"\w+", names)}
        body = re.sub(r"^import [^;]+;", "", code, flags=re.MULTILINE)
        called = set(re.findall(r"(?<![\w.])(?<!^  )(\w+)\(", body, re.MULTILINE))
        assert {name: homes.get(name) for name in imported} == imported, file
        assert set(imported) <= set(re.findall(r"\w+", body)), file
        assert {name for name in called if homes.get(name, file) != file} <= set(imported), file


def test_show_writes_a_page_and_gives_its_address(saved, tmp_path):
    page = tmp_path / "new folder" / "page.html"
    result = show(saved, "--html", page, "--episode", 2)
    assert (result.exit_code, result.output) == (0, f"{page.as_uri()}#episode=2\n")
    blocks = [given["data-block"] for _, given in tags_of(page) if "data-block" in given]
    assert blocks == ["episodes", "vocabulary", "index"]


def test_show_never_writes_over_the_batch(saved, tmp_path):
    before = saved.read_bytes()
    (tmp_path / "link").symlink_to(saved)
    for target in (saved, tmp_path / "link"):
        result = show(saved, "--html", target)
        assert result.exit_code == 2
        assert "BATCH itself" in result.output
    assert saved.read_bytes() == before


def test_a_bad_batch_leaves_the_old_page(saved, tmp_path):
    (page := tmp_path / "page.html").write_text("old")
    saved.write_text("not a batch\n")
    result = show(saved, "--html", page)
    assert result.exit_code == 1
    assert "Line 1" in result.output
    assert page.read_text() == "old"


def test_a_page_that_cannot_be_written_is_one_line(saved):
    result = show(saved, "--html", Path(saved, "page.html"))
    assert result.exit_code == 1
    assert result.output.startswith("Error: ")
    assert str(saved) in result.output
