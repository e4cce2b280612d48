from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parent.parent
SOURCES = "kernels", "ops", "services", "shared", "tailrace"
FAMILIES = Path("services/engine/tailrace_engine/models")  # it has a file for each family


def test_no_source_folder_has_more_than_12_modules():
    modules = [path for source in SOURCES for path in (ROOT / source).rglob("*.py")]
    counts = Counter(path.parent.relative_to(ROOT) for path in modules)
    assert counts.pop(FAMILIES)
    assert {folder: count for folder, count in counts.items() if count > 12} == {}
