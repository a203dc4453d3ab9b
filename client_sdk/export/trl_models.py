"""Whether what TRL's trainer saves is all that a worker needs to sample as the trainer does."""

from typing import Any

from client_sdk.export.checkpoints import require_plain_lora


def has_adapter(model: Any) -> bool:
    """True of PEFT's own models, and of those that transformers has loaded with an adapter."""
    return bool(getattr(model, "peft_config", None))


def require_pushable(trainer: Any) -> None:
    _require_gathered_weights(trainer)
    if has_adapter(trainer.model):
        _require_lora_alone(trainer.model)


def _require_gathered_weights(trainer: Any) -> None:
    """With these settings, `save_model` writes no weights and raises nothing."""
    state = trainer.accelerator.state
    if trainer.is_fsdp_enabled and "FULL_STATE_DICT" not in str(state.fsdp_plugin.state_dict_type):
        raise ValueError(
            "WeightSync needs whole weights, and FSDP is set to save shards. Set fsdp_state_dict_type in "
            "accelerate's config, or state_dict_type in fsdp_config, to FULL_STATE_DICT."
        )
    if trainer.is_deepspeed_enabled and not has_adapter(trainer.model):
        zero = state.deepspeed_plugin.deepspeed_config.get("zero_optimization", {})
        if zero.get("stage") == 3 and not zero.get("stage3_gather_16bit_weights_on_model_save"):
            raise ValueError(
                "WeightSync needs whole weights, and ZeRO-3 is set to save shards. Set "
                "stage3_gather_16bit_weights_on_model_save in DeepSpeed's config, or "
                "zero3_save_16bit_model in accelerate's, to true."
            )


def _require_lora_alone(model: Any) -> None:
    # TRL adds "ref", a frozen copy, for its KL term.
    names = sorted(model.peft_config.keys() - {"ref"})
    if names != ["default"]:
        raise ValueError(f'WeightSync pushes one adapter, whose adapter_name is "default", not {names}.')
    require_plain_lora(model.peft_config["default"].to_dict())
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and ".lora_" not in name:
            raise ValueError(f"WeightSync pushes only the adapter, but {name} is trained too. Freeze it.")
