"""For tools that run setup.py directly. pip does not: it builds with flit_core."""

import setuptools

from edgeseg import __version__

if int(setuptools.__version__.partition(".")[0]) < 77:
    raise SystemExit(
        f"setuptools {setuptools.__version__} cannot read pyproject.toml; setup.py needs 77 or "
        "later. Run `pip install .` instead."
    )
setuptools.setup(
    version=__version__,
    packages=setuptools.find_packages(include=["edgeseg", "edgeseg.*"]),
    package_data={"": ["*.*"]},
)
