"""The manual's quotations of the code."""

import ast
import re

from tests.support.paths import ROOT

PLACEHOLDER = "…"


def format_string_literal(node):
    if isinstance(node, ast.JoinedStr):
        return "".join(
            part.value if isinstance(part, ast.Constant) else "%s" for part in node.values
        )
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def test_troubleshooting_page_quotes_existing_messages():
    trees = (ast.parse(path.read_bytes()) for path in (ROOT / "edgeseg").rglob("*.py"))
    literals = "\n".join(format_string_literal(node) for tree in trees for node in ast.walk(tree))
    page = (ROOT / "docs/troubleshooting.md").read_text("utf-8")
    quotations = re.findall(r"^\| `(.+?)` \|", page, re.MULTILINE)
    assert len(quotations) > 40
    patterns = {
        quotation: ".*".join(
            re.escape(part.strip()) for part in quotation.strip(PLACEHOLDER).split(PLACEHOLDER)
        )
        for quotation in quotations
    }
    assert [text for text, pattern in patterns.items() if not re.search(pattern, literals)] == []


def test_development_page_names_existing_paths():
    text = (ROOT / "docs/development.md").read_text("utf-8")
    paths = re.findall(r"`((?:edgeseg|tests|scripts|benchmarks)/[\w./]*)`", text)
    assert len(paths) > 10
    assert [path for path in paths if not (ROOT / path).exists()] == []
