"""MkDocs hooks that collect the manual's files and generate its two reference pages.

The site has the repository's layout, so one relative link works both there and on GitHub.
"""

import html
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe
import typer
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import event_priority
from mkdocs.structure.files import File, Files
from pygments.formatters import HtmlFormatter  # type: ignore[import-untyped]

import edgeseg
from edgeseg.cli import app

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent
RELATIVE_LINK_PATTERN = re.compile(r"\]\(([^)#:]+)[)#]")
COMMANDS_MARKER = "<!-- generated: commands -->"
API_MARKER = "<!-- generated: api -->"


@event_priority(100)  # Before the plugins read the list.
def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Return the theme's files, README.md, docs/, and each file that a page links to."""
    site_files = Files(file for file in files if file.src_dir != config.docs_dir)
    pending_paths = [REPOSITORY_ROOT / "README.md", *Path(config.docs_dir).rglob("*")]
    while pending_paths:
        path = Path(os.path.normpath(pending_paths.pop()))
        if not (path.is_file() and path.is_relative_to(REPOSITORY_ROOT)):
            continue  # MkDocs reports a link to such a path.
        uri = path.relative_to(REPOSITORY_ROOT).as_posix()
        if uri in site_files.src_uris:
            continue
        site_files.append(
            File(uri, str(REPOSITORY_ROOT), config.site_dir, config.use_directory_urls)
        )
        if path.suffix == ".md":
            links = RELATIVE_LINK_PATTERN.findall(path.read_text("utf-8"))
            pending_paths += [path.parent / link for link in links]
    stylesheet = HtmlFormatter().get_style_defs(".highlight")
    site_files.append(File.generated(config, "pygments.css", content=stylesheet))
    return site_files


def on_page_markdown(markdown: str, config: MkDocsConfig, **_: Any) -> str:
    """Replace the marker of a reference page with the generated text."""
    if COMMANDS_MARKER in markdown:
        command = typer.main.get_command(app)
        context = command.context_class(command, info_name="edgeseg")
        return markdown.replace(COMMANDS_MARKER, "\n".join(format_command(context)))
    if API_MARKER in markdown:
        return markdown.replace(API_MARKER, "\n\n".join(format_api(config)))
    return markdown


def format_command(context: Any) -> Iterator[str]:
    """Yield the Markdown lines for the command of a Typer context, and for its subcommands."""
    command = context.command
    usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
    yield f"## {context.command_path}\n\n{command.help}\n\n```text\n{usage}\n```\n"
    help_records = [parameter.get_help_record(context) for parameter in command.params]
    if any(help_records):
        yield "| Option or argument | Description |\n|---|---|"
    for syntax, description in filter(None, help_records):
        yield f"| <code>{escape_table_cell(syntax)}</code> | {escape_table_cell(description)} |"
    yield ""
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from format_command(subcommand.context_class(subcommand, context, info_name=name))


def escape_table_cell(text: str) -> str:
    """Return plain `text` on one line, with the characters that Markdown interprets escaped."""
    return re.sub(r"([|*_\[\]\\])", r"\\\1", html.escape(" ".join(text.split()), quote=False))


def format_api(config: MkDocsConfig) -> Iterator[str]:
    """Yield mkdocstrings directives for the exported names, and for the types that they return."""
    handler = config.plugins["mkdocstrings"].get_handler("python")  # type: ignore[attr-defined]
    package = handler.collect("edgeseg", handler.get_options({}))
    exports = [package[name] for name in edgeseg.__all__]
    functions = [export for export in exports if export.is_function]
    classes = [export for export in exports if export.is_class]
    returned_paths = {
        name.canonical_path: None
        for function in functions
        if isinstance(function.returns, griffe.Expr)
        for name in function.returns.iterate(flat=True)
        if isinstance(name, griffe.ExprName) and name.canonical_path.startswith("edgeseg.")
    }
    exported_paths = {export.canonical_path for export in exports}
    sections = {
        "Classes": [export.path for export in classes],
        "Functions": [export.path for export in functions],
        "Return types": [path for path in returned_paths if path not in exported_paths],
    }
    for title, paths in sections.items():
        yield f"## {title}"
        yield from (f"::: {path}" for path in paths)
