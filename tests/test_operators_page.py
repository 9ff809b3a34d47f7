"""The generated page of operators, and the count of formula lines."""

import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[1]
SCRIPT = runpy.run_path(str(ROOT / "scripts/operators_page.py"))


def test_the_page_is_current():
    page = SCRIPT["page"]()
    assert (ROOT / "docs/operators.md").read_text("utf-8") == page + "\n", "run scripts/operators_page.py"


def test_a_row_gives_versions_types_and_source():
    page = SCRIPT["page"]()
    assert re.search(r"\| Relu \| 1, 6, 13, 14[\d, ]* \| floats i8 i16 i32 i64 \| `[\w/]+\.py` \|", page)
    assert re.search(r"\| ImageDecoder \|.*\| refused \|", page)
    assert "## ai.onnx.ml" in page and "## com.microsoft" in page


def test_lines_of_code_leave_out_prose(tmp_path):
    (tmp_path / "f.py").write_text('"""One,\ntwo."""\n\n# why\ndef f():\n    """What."""\n    return 1  # how\n')
    assert SCRIPT["code_lines"](tmp_path / "f.py") == 2


def test_the_shared_builder_is_counted():
    report = SCRIPT["lines_report"]()
    assert re.search(r"^builder.py +\d+ +0 +shared$", report, re.MULTILINE)
    total = sum(int(lines) for lines in re.findall(r"^[\w/]+\.py +(\d+)", report, re.MULTILINE))
    assert f"\n{total} lines of code for " in report
