"""What a folder of weights must be for a worker to load all of it."""

import json
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

OWNER_ONLY = 0o600
# SGLang adds `lora_alpha / r * B @ A` to the base model's weights, and passes over most other settings.
NOT_PLAIN_LORA = (
    "alora_invocation_tokens",
    "alpha_pattern",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "rank_pattern",
    "trainable_token_indices",
    "use_dora",
    "use_qalora",
    "use_rslora",
)
PLAIN_LORA = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The others, such as PiSSA, change the base model too.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}


def require_kind(folder: Path, *, is_adapter: bool) -> None:
    """SGLang skips tensors whose names it does not know, so the wrong kind can load as nothing."""
    config = folder / "adapter_config.json"
    if is_adapter:
        if not config.exists():
            raise ValueError(f"{folder} has no {config.name}. To push a whole model, leave adapter out.")
        require_plain_lora(json.loads(config.read_text()))
    elif config.exists():
        raise ValueError(f"{folder} holds a LoRA adapter. Pass adapter=NAME, and give sessions that name.")


def require_plain_lora(config: Mapping[str, Any]) -> None:
    names = [name for name, plain in PLAIN_LORA.items() if config.get(name, plain[0]) not in plain]
    names += [name for name in NOT_PLAIN_LORA if config.get(name)]
    if names:
        raise ValueError(
            f"SGLang cannot serve an adapter with {names[0]}={config[names[0]]!r} as it is trained. "
            "Use plain LoRA, or merge the adapter and push the whole model."
        )


def share_weights(folder: Path) -> None:
    """safetensors writes for the owner alone, whatever the umask, and a worker may be another user."""
    mode = _mode_of_new_files()
    for file in folder.glob("*.safetensors"):
        if stat.S_IMODE(file.lstat().st_mode) == OWNER_ONLY:
            # Another's file stays as it is. A worker that cannot read it says so.
            with suppress(OSError):
                file.chmod(mode)


def _mode_of_new_files() -> int:
    """`os.umask` tells the mask only by changing it, for every thread."""
    with TemporaryDirectory() as folder:
        probe = Path(folder, "probe")
        probe.touch()
        return stat.S_IMODE(probe.stat().st_mode)
