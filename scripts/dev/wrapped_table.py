"""Writes the last table of docs/patch.md from the sites that the shim wraps."""

from pathlib import Path

from zero3_shim.compat import sites

PAGE = Path(__file__).parents[2] / "docs" / "patch.md"
_MARK = "<!-- The rest is written by scripts/dev/wrapped_table.py from zero3_shim/compat/sites.py. -->\n"


def page() -> str:
    names: dict[tuple[str, str], list[str]] = {}
    for site in vars(sites).values():
        if isinstance(site, sites.Site):
            names.setdefault((site.when, site.why), []).append(f"`{site.name}`")
    rows = [f"| {when} | {', '.join(wrapped)} | {why} |\n" for (when, why), wrapped in names.items()]
    return PAGE.read_text().partition(_MARK)[0] + _MARK + "\n| When | Wrapped | Why |\n|---|---|---|\n" + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(page())
