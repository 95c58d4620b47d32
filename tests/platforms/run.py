"""Runs the CPU kernels for other platforms, under emulators on x86-64 Linux: make test-platforms"""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
DOWNLOADS, CONSTRAINTS = ROOT / ".platforms", ROOT / "constraints.txt"
PYTHON_VERSION = "3.11"
ARM_LIBRARIES = Path("/usr/aarch64-linux-gnu")  # where Debian's cross packages install
ARM_LOADER = str(ARM_LIBRARIES / "lib/ld-linux-aarch64.so.1")

PACKAGES = ["llvmlite", "numpy", "ml_dtypes", "pytest"]
# pip reads a wheel's conditions as if for Linux. It would leave out colorama, and add CUDA to torch.
WINDOWS_PACKAGES = ["colorama", "filelock", "fsspec", "jinja2", "networkx", "setuptools", "sympy", "typing-extensions"]
CHECKS_WITHOUT_TORCH = ["check_platform.py", "check_formats.py", "check_rules.py", "check_symbols.py"]
ALL_CHECKS = [*CHECKS_WITHOUT_TORCH, "check_torch.py"]

SOURCES = {
    "micromamba": "conda-forge's package micromamba",
    "qemu-aarch64": "Debian's package qemu-user",
    "qemu-x86_64": "Debian's package qemu-user",
    "wine": "Debian's packages wine and wine64",
    ARM_LOADER: "Debian's package libc6-arm64-cross",
}


class Python(NamedTuple):
    command: list[str | Path]
    variables: dict[str, str]


class Platform(NamedTuple):
    set_up: Callable[[], Python]
    needs: list[str]
    checks: list[str] = ALL_CHECKS


def fetch(folder, conda_platform, conda_packages, wheel_platforms, *pip_requests):
    """Put a foreign Python in `folder/python` and its packages in `folder/site`, unless they are there already."""
    stamp, wanted = folder / "contents", repr((PYTHON_VERSION, conda_packages, pip_requests, CONSTRAINTS.read_text()))
    if stamp.exists() and stamp.read_text() == wanted:
        return
    if folder.exists():
        shutil.rmtree(folder)
    create = ["micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge", "--platform", conda_platform]
    subprocess.run([*create, "--prefix", folder / "python", f"python={PYTHON_VERSION}", *conda_packages], check=True)
    install = [
        *(sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--only-binary", ":all:"),
        *("--constraint", CONSTRAINTS, "--target", folder / "site", "--python-version", PYTHON_VERSION),
        *(f"--platform={name}" for name in wheel_platforms),
    ]
    for request in pip_requests:
        subprocess.run([*install, *request], check=True)
    stamp.write_text(wanted)


def arm():
    folder = DOWNLOADS / "arm"
    wheel_platforms = ["manylinux_2_28_aarch64", "manylinux2014_aarch64"]
    fetch(folder, "linux-aarch64", ["libstdcxx", "libgomp"], wheel_platforms, PACKAGES)
    return Python(
        ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", ARM_LIBRARIES, folder / "python/bin/python"],
        {"PYTHONPATH": f"{ROOT / 'src'}:{folder / 'site'}"},
    )


def windows():
    folder = DOWNLOADS / "windows"
    fetch(folder, "win-64", [], ["win_amd64"], [*PACKAGES, *WINDOWS_PACKAGES], ["--no-deps", "--upgrade", "torch"])
    variables = {
        "WINEPREFIX": str(folder / "wine"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe=",  # no prompts for add-ons, and no desktop menus
        "WINEPATH": _in_wine(folder / "python"),
        "PYTHONPATH": _in_wine(ROOT / "src", folder / "site"),
        "KMP_AFFINITY": "disabled",  # torch's OpenMP would ask for NUMA nodes, which Wine does not implement
    }
    as_windows_10 = ["wine", "reg", "add", r"HKCU\Software\Wine", "/v", "Version", "/d", "win10", "/f"]
    subprocess.run(as_windows_10, env=os.environ | variables, stdin=subprocess.DEVNULL, check=True)
    variables["WINEDLLOVERRIDES"] += ";ucrtbase=n"  # Microsoft's C library, which comes with this Python
    return Python(["wine", folder / "python/python.exe"], variables)


def _in_wine(*paths):
    return ";".join("Z:" + str(path).replace("/", "\\") for path in paths)


def x86(processor):
    return Python(["qemu-x86_64", "-cpu", f"{processor},check=off", sys.executable], {"PYTHONPATH": str(ROOT / "src")})


PLATFORMS = {
    # PyPI's torch for Arm is a CUDA build, which does not start without gigabytes of libraries.
    "arm": Platform(arm, ["qemu-aarch64", ARM_LOADER, "micromamba"], CHECKS_WITHOUT_TORCH),
    "windows": Platform(windows, ["wine", "micromamba"]),
    "avx2": Platform(lambda: x86("Haswell"), ["qemu-x86_64"]),
    "sse4": Platform(lambda: x86("Nehalem"), ["qemu-x86_64"]),
}


def passes(name):
    print(f"== {name}", flush=True)
    try:
        python = PLATFORMS[name].set_up()
    except subprocess.CalledProcessError as error:
        print(f"Could not set up {name}: {error}")
        return False
    # Other plugins of the development environment are slow to load under an emulator.
    variables = os.environ | python.variables | {"EMULATED_PLATFORM": name, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    checks = [f"tests/platforms/{check}" for check in PLATFORMS[name].checks]
    # A fallback to the plain path warns, and must not pass for a kernel.
    pytest = ["-m", "pytest", "--quiet", "-p", "no:cacheprovider", "-W", "error:nesterov cannot use", *checks]
    # Through a pipe, since Python under Wine does not start if its output is a file.
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([*python.command, *pytest], cwd=ROOT, env=variables, **streams) as process:
        while output := process.stdout.read1():
            sys.stdout.buffer.write(output)
            sys.stdout.flush()
    return process.returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="platform", help=f"any of {', '.join(PLATFORMS)}; by default all")
    names = parser.parse_args().names or [*PLATFORMS]
    if unknown := [name for name in names if name not in PLATFORMS]:
        parser.error(f"there is no platform {unknown[0]!r}; choose from {', '.join(PLATFORMS)}")
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        sys.exit("The emulators need Linux on x86-64.")
    needs = sorted({need for name in names for need in PLATFORMS[name].needs})
    if missing := [need for need in needs if not (shutil.which(need) or Path(need).is_file())]:
        sys.exit("\n".join(f"{need} is missing. Install {SOURCES[need]}." for need in missing))

    results, lines = [], []
    for name in names:
        start = time.monotonic()
        results.append(passes(name))
        lines.append(f"{name}: {'passed' if results[-1] else 'FAILED'} in {time.monotonic() - start:.0f} s")
    print(*lines, sep="\n")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
