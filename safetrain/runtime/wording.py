"""How a message names its model, and spells a setting so that its reader can paste it."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Sequence
from typing import Literal, NamedTuple

# Hydra reads an entry that is not of this form as a number, or refuses it, unless it is quoted.
_PLAIN_ENTRY = re.compile(r"(?=.*[A-Za-z])[\w.:*?-]+")


class Wording(NamedTuple):
    """Settings are Hydra overrides, keyword arguments, or options of ``safetrain.run``."""

    model: str = ""
    style: Literal["config", "keyword", "option"] = "keyword"

    def about(self, text: str) -> str:
        return f"{self.model}: {text}" if self.model else text

    def key(self, key: str) -> str:
        spellings = {"config": f"precision.{key}", "option": f"--{key.replace('_', '-')}"}
        return spellings.get(self.style, key)

    def setting(self, key: str, value: str | int) -> str:
        if self.style == "option":
            return f"{self.key(key)} {shlex.quote(str(value))}"
        if self.style == "keyword":
            return f"{key}={json.dumps(value)}"
        return f"precision={value}" if key == "dtype" else f"{self.key(key)}={value}"

    def fp32_modules(self, entries: Sequence[str]) -> str:
        if self.style == "option":
            return self.setting("fp32_modules", ",".join(entries))
        if self.style == "keyword":
            return f"fp32_modules={json.dumps(list(entries))}"
        quoted = (each if _PLAIN_ENTRY.fullmatch(each) else json.dumps(each) for each in entries)
        return f"'precision.fp32_modules=[{','.join(quoted)}]'"

    def unaudited(self, why: str) -> str:
        return f"the comparison with fp32 {why}; {self.setting('audit_every', 0)} turns it off"


CONFIG, KEYWORDS = Wording(style="config"), Wording()
