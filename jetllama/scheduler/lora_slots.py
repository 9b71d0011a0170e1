"""Which adapter is in which of the device's LoRA slots."""

from collections import OrderedDict

from jetllama.step import NO_ADAPTER, Adapter, LoadAdapter, Preparation


class LoraSlots:
    """An adapter that nobody holds stays where it is, until it is the least recently used."""

    def __init__(self, count: int) -> None:
        self.loaded: list[Adapter | None] = [None] * count
        self._holders = [0] * count
        self._idle = OrderedDict.fromkeys(range(count))  # Least recently used first.

    def has_room_for(self, adapter: Adapter | None) -> bool:
        return adapter is None or bool(self._idle) or adapter in self.loaded

    def hold(self, adapter: Adapter | None, loads: list[Preparation]) -> int:
        """Returns the adapter's slot. If it has to be copied there, that is added to `loads`."""
        if adapter is None:
            return NO_ADAPTER
        if adapter in self.loaded:
            lora_slot = self.loaded.index(adapter)
        else:
            lora_slot = next(iter(self._idle))
            self.loaded[lora_slot] = adapter
            loads.append(LoadAdapter(lora_slot, adapter))
        self._idle.pop(lora_slot, None)
        self._holders[lora_slot] += 1
        return lora_slot

    def release(self, lora_slot: int) -> None:
        if lora_slot != NO_ADAPTER:
            self._holders[lora_slot] -= 1
            if not self._holders[lora_slot]:
                self._idle[lora_slot] = None

    def forget(self) -> None:
        """Empties every slot, since the device's state is lost. Nobody may hold one."""
        self.loaded = [None] * len(self.loaded)
