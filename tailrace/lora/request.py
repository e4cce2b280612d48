"""Names the adapter that a prompt is to be answered with."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LoRARequest:
    """The adapter is loaded when it is first used, and again if its id or its path changes."""

    lora_name: str
    lora_int_id: int
    lora_path: str = ""  # a folder or a hub name; one that `lora_modules` has loaded needs none
    load_inplace: bool = False  # Read its files again at each call.
