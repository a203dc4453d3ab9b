"""The docs' examples run, their links lead somewhere, and their tables list what the code has."""

import ast
import asyncio
import json
import re
import sys
from pathlib import Path

import pytest

from gateway_service import errors
from gateway_service.cli import serve
from scripts.openapi import describe

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUN_PAGE = f"""
import asyncio, inspect, sys
code = compile(open("page.py").read(), "page.py", "exec", flags={ast.PyCF_ALLOW_TOP_LEVEL_AWAIT})
if inspect.iscoroutine(running := eval(code)):
    asyncio.run(running)
"""


def code_of(page, kind="python"):
    return "".join(re.findall(rf"^```{kind}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


def text_of(name):
    return (ROOT / "docs" / name).read_text()


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
async def test_a_pages_python_runs(page, gateway, tmp_path):
    gateway.engine.script = lambda _: gateway.encode("The answer is 4.<|im_end|>")
    (tmp_path / "page.py").write_text(code_of(page).replace("http://127.0.0.1:8000", gateway.url))
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", RUN_PAGE, cwd=tmp_path, stderr=asyncio.subprocess.PIPE
    )
    _, complaint = await process.communicate()
    assert process.returncode == 0, complaint.decode()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_openapi_file_is_current():
    assert json.loads(text_of("openapi.json")) == json.loads(json.dumps(describe())), "Run: make openapi"


def test_every_flag_is_documented_with_its_default():
    for option in serve.command.params:
        default = "" if option.default is None or option.is_flag else f" `{option.default}` |"
        assert f"| `{option.opts[0]}` |{default}" in text_of("settings.md")


def test_every_error_code_is_documented():
    kinds = [kind for kind in vars(errors).values() if isinstance(kind, type) and hasattr(kind, "code")]
    assert [kind.code for kind in kinds if f"`{kind.code}`" not in text_of("http-api.md")] == []


async def test_every_metric_is_documented(gateway):
    names = re.findall(r"# TYPE (\w+)", (await gateway.request("GET", "/metrics")).body.decode())
    listed = set(re.findall(r"`(gateway_\w+)", text_of("operations.md")))
    assert {name for name in names if not name.endswith("_created")} == listed
