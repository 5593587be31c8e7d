"""Lines of Python in the core and in the whole package."""

from pathlib import Path

from benchmarks.figures import report

PACKAGE = Path(__file__).parents[1] / "agentenv_trl"


def main():
    met = []
    for folder, limit in ((PACKAGE / "core", 1_500), (PACKAGE, 22_000)):
        lines = sum(path.read_text(encoding="utf-8").count("\n") for path in folder.rglob("*.py"))
        met.append(report(f"lines in {folder.name}/", f"{lines:,}", f"<= {limit:,}", lines <= limit))
    return all(met)


if __name__ == "__main__":
    raise SystemExit(not main())
