"""`meshwright devices`: what is here, and what is visible."""

import json
import sys
from typing import TYPE_CHECKING, Any

from meshwright.cli.options import AsJson
from meshwright.support.units import format_bytes

if TYPE_CHECKING:
    from meshwright.devices import Device, Listing


def devices(as_json: AsJson = False) -> None:
    """List every vendor's devices, and say which of them a mask hides and why."""
    from meshwright.devices import survey

    listings = survey()
    if as_json:
        print(json.dumps(_document(listings), indent=2))
    else:
        _print_tables(listings)
    for listing in listings:
        for message in (*listing.warnings, *listing.problems):
            print(f"meshwright: {message}", file=sys.stderr)


def _entry(device: "Device") -> dict[str, Any]:
    from meshwright.devices import supports_bfloat16

    keys = ("kind", "index", "label", "physical_id", "name", "memory_bytes", "used_bytes", "uuid", "health")
    entry = {key: getattr(device, key) for key in keys}
    return entry | {"numa_node": device.numa_node, "bfloat16": supports_bfloat16(device)}


def _document(listings: list["Listing"]) -> dict[str, Any]:
    from meshwright.devices import host

    return {
        "devices": [_entry(device) for listing in listings for device in listing.visible],
        "hidden": [
            _entry(hidden.device) | {"index": None, "reason": hidden.reason}
            for listing in listings
            for hidden in listing.hidden
        ],
        "problems": [problem for listing in listings for problem in listing.problems],
        "warnings": [warning for listing in listings for warning in listing.warnings],
        "cpu": {
            "budget": host.cpu_budget(),
            "allowed": host.allowed_cpus(),
            "quota": host.cpu_quota(),
            "numa_nodes": host.numa_nodes(),
        },
    }


def _print_tables(listings: list["Listing"]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table("Device", "Label", "Physical id", "Name", "Memory", "Notes", box=None, pad_edge=False)
    for listing in listings:
        rows = [(str(device), device, "") for device in listing.visible]
        rows += [(hidden.device.kind, hidden.device, f"hidden: {hidden.reason}") for hidden in listing.hidden]
        for title, device, hiding in rows:
            memory = "unknown" if device.memory_bytes is None else format_bytes(device.memory_bytes)
            ids = ("", "") if device.kind == "cpu" else (device.label, device.physical_id)
            table.add_row(
                title, *ids, device.name, memory, hiding or _notes(device), style="dim" if hiding else None
            )
    # Names and masks are other people's text, and a UUID is of no use cut short.
    for column in table.columns:
        column.overflow = "fold"
    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 1000).print(
        table
    )


def _notes(device: "Device") -> str:
    from meshwright.devices import host

    notes = []
    if device.kind == "cpu":
        quota, nodes = host.cpu_quota(), len(host.numa_nodes())
        notes.append(f"{host.cpu_budget()} of {len(host.allowed_cpus())} cores usable")
        notes += [f"quota {quota:g}"] if quota else []
        notes += [f"{nodes} NUMA nodes"] if nodes > 1 else []
    if device.used_bytes is not None:
        notes.append(f"{format_bytes(device.used_bytes)} in use")
    if device.numa_node is not None:
        notes.append(f"NUMA node {device.numa_node}")
    if device.health not in (None, "OK"):
        notes.append(f"health: {device.health}")
    return ", ".join(notes)
