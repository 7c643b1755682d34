"""Tables into the pages of the manual."""

import argparse
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"


def markdown(rows):
    """A table from a list of dicts."""
    header = list(dict.fromkeys(key for row in rows for key in row))
    lines = [header, ["---"] * len(header), *([row.get(key, "") for key in header] for row in rows)]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def machine(*packages):
    """The hardware and the versions behind a table."""
    import jax

    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    hardware = f"{os.cpu_count()} cores of {names[0] if names else platform.processor()}"
    if jax.default_backend() != "cpu":
        hardware += f", with jaxdr on {jax.devices()[0].device_kind}"
    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", *packages))
    return f"Measured on {hardware}; Python {platform.python_version()}, {versions}."


def parser(description, sections):
    """The command line that both pages share."""
    result = argparse.ArgumentParser(description=description)
    result.add_argument("sections", nargs="*", help=f"some of: {', '.join(sections)}")
    result.add_argument("--write", action="store_true", help="rewrite the tables in docs/")
    return result


def publish(page, section, text, write):
    """Print a section, and put it between its markers in the page."""
    print(f"\n## {section}\n\n{text}", flush=True)
    if write:
        path, marker = DOCS / page, f"<!-- {section} -->"
        before, _, after = path.read_text().split(marker)
        path.write_text(f"{before}{marker}\n\n{text}\n\n{marker}{after}")
