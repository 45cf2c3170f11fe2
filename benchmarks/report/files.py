"""Writing reports and figures. A file is replaced only if we wrote it, and nobody has edited it since."""

import re
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from urllib.parse import quote

from tilewise.benchmarks.report.results import FILE_NAME, BenchmarkError, replace_file

_SEAL = "<!-- Drawn by tilewise, which replaces this page only while it is unedited: {:08x} -->\n"
# How a report and a comparison began when the result file had format 1, and pages had no seal.
_UNSEALED = re.compile(
    r"# Benchmark report\n\n\*\*.*\*\*\n\nSet-up: |# From .* to .*\n\n\*\*(Our speed|None of our rows|Speed was not)"
)


def file_name(text: str) -> str:
    """A name that is safe on any file system, and differs for different texts."""
    safe = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:60]
    return safe if safe == text else f"{safe or 'suite'}-{zlib.crc32(ascii(text).encode()):08x}"


def page_of(source: Path, folder: Path | None = None) -> Path:
    """The report of a result file. It is named after the file, so that the reports of several can share a folder."""
    return (folder or source.parent) / ("report.md" if source.name == FILE_NAME else f"{source.stem}-report.md")


def beside(report: Path, name: str) -> Path:
    """The report's folder for its plots, suites or figures."""
    return report.with_name(report.stem.removesuffix("report") + name)


def sealed(page: str) -> bytes:
    """The page with its seal: a last line that holds the checksum of the rest."""
    body = page.encode(errors="replace")
    return body + _SEAL.format(zlib.crc32(body)).encode()


def write_report(contents: Mapping[Path, bytes], first_page: Path) -> None:
    """Our pages are known by their seals, and our PNGs by their metadata."""
    earlier = first_page.read_text("utf-8", errors="replace") if first_page.exists() else ""
    seal = _SEAL.partition("{")[0]

    def is_ours(path: Path) -> bool:
        if seal not in earlier and _UNSEALED.match(earlier):
            if path == first_page or f"({quote(str(path.relative_to(first_page.parent)))})" in earlier:
                return True
        if path.suffix == ".png":
            return b"Software\0tilewise" in path.read_bytes()
        page = path.read_text("utf-8", errors="replace")
        return page.encode() == sealed(page.rpartition(seal)[0])

    _write(contents, is_ours)


def write_figures(contents: Mapping[Path, bytes], folder: Path) -> None:
    """A CSV has no room for a seal, so a hidden file lists the checksums of all that we wrote."""

    def checksum(path: Path, content: bytes) -> bytes:
        return f"{zlib.crc32(content):08x} {path.name}".encode()

    ledger = folder / ".drawn"
    known = set(ledger.read_bytes().splitlines() if ledger.exists() else ())
    known |= {checksum(path, content) for path, content in contents.items()}
    contents = {ledger: b"\n".join(sorted(known)), **contents}
    _write(contents, lambda path: path == ledger or checksum(path, path.read_bytes()) in known)


def _write(contents: Mapping[Path, bytes], is_ours: Callable[[Path], bool]) -> None:
    """Writes nothing if any of the files exists and is not ours."""
    for path in contents:
        if path.exists() and not is_ours(path):
            advice = "move it away, or draw elsewhere with `tilewise report RUN --out DIR`"
            raise BenchmarkError(f"{path} was not drawn by tilewise, or has been edited: {advice}")
    for path, content in contents.items():
        replace_file(path, content)
