"""From what Ray handed out to ranks, masks and an address. Needs no Ray."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from meshwright.devices import Listing
from meshwright.devices.masks import in_numeric_order, named_by
from meshwright.devices.process import mask_in_force
from meshwright.devices.registry import all_vendors
from meshwright.errors import DeviceError, LaunchError
from meshwright.launch import network


@dataclass(frozen=True)
class Slot:
    """One bundle of the placement group, as its agent sees it."""

    bundle: int
    node_id: str
    ip: str
    host: str
    device_id: str | None
    """Ray's id: an entry of the mask that Ray read, or else a position. Only accelerators have one."""

    @property
    def node(self) -> str:
        return f"{self.host} ({self.ip}, Ray node {self.node_id})"


def by_node(slots: Sequence[Slot], first_node_id: str) -> list[list[Slot]]:
    """The slots in rank order. Several nodes can share a name or an IP, so only the node id groups them."""
    place = {label: position for position, label in enumerate(device_ids(slots))}
    nodes: dict[str, list[Slot]] = {}
    for slot in sorted(slots, key=lambda slot: (place.get(slot.device_id or "", 0), slot.bundle)):
        nodes.setdefault(slot.node_id, []).append(slot)
    return sorted(
        nodes.values(), key=lambda node: (node[0].node_id != first_node_id, node[0].ip, node[0].node_id)
    )


def device_ids(slots: Sequence[Slot]) -> list[str]:
    return in_numeric_order(list({slot.device_id for slot in slots if slot.device_id is not None}))


def mask_variables() -> list[str]:
    return [variable for maker in all_vendors() for mask in maker.masks for variable in mask.variables]


def device_label(
    device_id: str, read_by_ray: Sequence[str] | None, declared: int, listing: Listing, env: Mapping[str, str]
) -> str:
    """What the node's mask, in `env`, calls the device that Ray calls `device_id`.

    Ray hands out positions among the `declared` devices. It knows one variable for each resource, and turns
    a position into an entry of that if it is set. The vendor's runtime may well go by another variable.
    """
    position = int(device_id) if read_by_ray is None else list(read_by_ray).index(device_id)
    label = _label_at(position, read_by_ray is None and declared == len(listing.visible), listing, env)
    # A node with no such hardware at all may declare it for a trial.
    if label is None or ((listing.visible or listing.hidden) and not named_by(label, listing.visible)):
        usable = ", ".join(device.label for device in listing.visible) or "none"
        raise DeviceError(
            f"Ray assigned device {device_id} of the {declared} that its node declares, which is not among "
            f"the {listing.vendor.kind} devices that can be used there: {usable}. Run `meshwright devices` "
            "on that node, and declare as many in `ray start`."
        )
    return label


def _label_at(position: int, as_listed: bool, listing: Listing, env: Mapping[str, str]) -> str | None:
    if as_listed:
        return listing.visible[position].label
    mask, variable = mask_in_force(listing.vendor, env)
    entries = mask.entries(env[variable]).labels if variable in env else None
    if entries is None:
        return str(position)
    return entries[position] if position < len(entries) else None


def local_index(device_id: str | int, variable: str, mask: str | None) -> int:
    """The torch index, under a mask, of the device that has the label `device_id`."""
    label = str(device_id)
    if mask is None and label.isdecimal():
        return int(label)
    rules = next(each for maker in all_vendors() for each in maker.masks if variable in each.variables)
    entries = rules.entries(mask or "").labels
    if entries is None and label.isdecimal():
        return int(label)
    entries = list(entries or []) if rules.order == "kept" else in_numeric_order(entries or [])
    if label not in entries:
        setting = f"{variable} is unset" if mask is None else f"{variable}={mask}"
        raise DeviceError(
            f"Ray assigned device {label}, but in its worker {setting}. "
            "Set the mask before `ray start`, and not with --env or in a runtime environment."
        )
    return entries.index(label)


def rendezvous_address(nodes: Sequence[Sequence[Slot]]) -> str:
    """Rank 0's IP, never its name, which perhaps only it can resolve."""
    if len(nodes) == 1:
        return network.LOOPBACK
    enclosed = [node[0] for node in nodes if network.is_loopback(node[0].ip)]
    if 0 < len(enclosed) < len(nodes):
        raise LaunchError(
            f"Node {enclosed[0].node} has a loopback address, which the other nodes cannot reach. "
            "Start it with `ray start --node-ip-address`, and set GLOO_SOCKET_IFNAME to that interface."
        )
    return nodes[0][0].ip
