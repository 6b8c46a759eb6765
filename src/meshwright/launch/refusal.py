"""How a worker turns down its input."""

import sys
from typing import NoReturn

from meshwright.launch.startup.sitecustomize import pending_note, report


def refuse(message: str) -> NoReturn:
    """Exit with 2. The launcher prints the message once, however many ranks refuse, and stops the rest."""
    message = f"{message}{pending_note(str(message))}"
    if not report(refusal=message):
        print(f"meshwright: {message}", file=sys.stderr)
    sys.exit(2)
