"""The `edgeseg doctor` command."""

from dataclasses import asdict

from typer import Exit

from edgeseg.cli import options
from edgeseg.cli.console import print_report, show_progress


def doctor(as_json: options.Json = False) -> None:
    """Check the installation and each back end.

    It checks the GPU software and the libraries, then runs the starter model on each back end.
    Each problem is marked with ! and has a fix. The exit status is 1 if there is a problem.
    """
    from edgeseg.runtime.diagnostics.doctor import examine

    with show_progress(allow_bar=False) as progress:  # The bar needs rich, which may be broken.
        findings = examine(progress)
    lines = [
        f"{'!' if finding.is_problem else ' '} {finding.name:<21} {finding.state}"
        + (f"\n{'':24}Fix: {finding.fix}" if finding.fix else "")
        for finding in findings
    ]
    problems = [finding.name for finding in findings if finding.is_problem]
    print_report({"findings": list(map(asdict, findings)), "problems": problems}, lines, as_json)
    if problems:
        raise Exit(1)
