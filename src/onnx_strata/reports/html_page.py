"""Makes one self-contained HTML page of a report. The files in `page/` draw it, from the report's own JSON."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Mapping
from importlib import resources
from string import Template
from typing import Any


def report_page(report: Mapping[str, Any]) -> str:
    folder = resources.files("onnx_strata.reports") / "page"
    page, style, script = ((folder / f"report.{suffix}").read_text("utf-8") for suffix in ("html", "css", "js"))
    # Inside a script element only `<` can end the data, and JSON has it only in strings.
    data = json.dumps(report, separators=(",", ":")).replace("<", "\\u003c")
    policy = f"default-src 'none'; style-src '{_digest(style)}'; script-src '{_digest(script)}'"
    return Template(page).substitute(policy=policy, style=style, script=script, data=data)


def _digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
