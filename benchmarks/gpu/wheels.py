"""Fills a folder with the wheels that a GPU's machine with no network needs.

This file imports only the standard library, since it runs before anything is installed.
"""

import argparse
import json
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path
from urllib.parse import unquote, urlparse

from benchmarks.gpu import ROOT

_PIP = sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet"
_LARGE_BYTES = 2 << 20


def requirements() -> list[str]:
    """SciPy serves one case's reference."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = project["optional-dependencies"]
    return [*project["dependencies"], *extras["cuda"], *extras["test"], "scipy"]


def install_missing(folder: Path, site: str) -> None:
    """Puts in `site` only what this Python lacks or has too old, and changes nothing else."""
    offline = "install", "--no-index", "--root-user-action=ignore"
    planning = "--dry-run", "--report", "-", "--find-links", str(folder.absolute())
    plan = subprocess.run([*_PIP, *offline, *planning, *requirements()], stdout=subprocess.PIPE)
    if plan.returncode:
        raise SystemExit(f"Put a wheel of what pip names above in {folder}, and run this again.")
    chosen = [each["download_info"]["url"] for each in json.loads(plan.stdout)["install"]]
    if files := [unquote(urlparse(url).path) for url in chosen]:
        print(
            "From the wheels:", *(Path(file).name.partition("-")[0] for file in files), flush=True
        )
        subprocess.run([*_PIP, *offline, "--no-deps", "--target", site, *files], check=True)


def repack(wheel: Path) -> None:
    """With bzip2, which pip reads too. That takes 7 MB off llvmlite's 60."""
    draft = wheel.with_suffix(".draft")
    with zipfile.ZipFile(wheel) as old, zipfile.ZipFile(draft, "w") as new:
        for member in old.infolist():
            new.writestr(member, old.read(member), zipfile.ZIP_BZIP2)
    draft.replace(wheel)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.wheels", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path)
    add("--python", default="{}.{}".format(*sys.version_info), help="that machine's version")
    add("--arch", default="x86_64", help="its processor")
    add("--without", nargs="+", default=[], metavar="NAME", help="packages that it has already")
    options = parser.parse_args()
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))]
    platforms = [f"--platform={tag}_{options.arch}" for tag in tags]
    wanted = "--only-binary=:all:", "--python-version", options.python, *platforms
    subprocess.run([*_PIP, "download", *wanted, "-d", options.folder, *requirements()], check=True)
    present = {name.lower().replace("-", "_") for name in options.without}
    for wheel in list(options.folder.glob("*.whl")):
        if wheel.name.partition("-")[0].lower() in present:
            wheel.unlink()
        elif wheel.stat().st_size > _LARGE_BYTES:
            repack(wheel)
    sizes = [wheel.stat().st_size for wheel in options.folder.glob("*.whl")]
    print(f"{len(sizes)} wheels, of {sum(sizes) / (1 << 20):.1f} MiB together")


if __name__ == "__main__":
    main()
