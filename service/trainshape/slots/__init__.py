"""Which slots of which hosts a job may use, from a hostfile and filters. Contacts no host."""

from trainshape.slots.resolve import ResolvedSlots, resolve_slots

__all__ = ["ResolvedSlots", "resolve_slots"]
