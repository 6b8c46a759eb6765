"""The sweep's results: a file with a line of JSON for each trial. An architecture's last line counts."""

import json
from dataclasses import asdict, dataclass, field

LIBRARIES = ("transformers", "diffusers", "timm")
MOST_ON_A_RANK = 0.75


@dataclass
class Row:
    library: str
    name: str
    verdict: str
    """"equal", "wrong", "refused", "crashed", "too slow" or "not built"."""
    detail: str = ""
    model: str = ""
    """The class."""
    inputs: list[str] = field(default_factory=list)
    generates: bool = False
    gaps: list[str] = field(default_factory=list)
    share: float | None = None
    """Of the weights, on the fuller of two ranks."""
    pieces: str = ""
    """Why it runs in pieces, if it does."""
    in_float64: bool = False
    """Rounding alone changes the unsplit model's results in float32."""
    seconds: float = 0
    versions: dict[str, str] = field(default_factory=dict)

    @property
    def key(self):
        return f"{self.library}/{self.name}"

    @property
    def outcome(self):
        """A fault counts even if the trial left something out, but a success does not."""
        if self.verdict != "equal":
            return self.verdict
        if self.share > MOST_ON_A_RANK:
            return "hardly split"
        return "partly tried" if self.gaps else "works"


def read_rows(path):
    lines = path.read_text().splitlines() if path.exists() else []
    return {row.key: row for row in (Row(**json.loads(line)) for line in lines)}


def append_row(path, row):
    with path.open("a") as file:
        file.write(json.dumps(asdict(row)) + "\n")
