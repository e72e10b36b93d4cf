"""Converts a network's architecture to JSON values and back."""

import dataclasses
import json
from collections.abc import Iterable
from typing import Any

from fsljax.backbones import BACKBONES, Backbone, Conv4, ConvNeXt, ResNet, ResNet12, ViT
from fsljax.errors import UserError
from fsljax.heads import HEADS, Head
from fsljax.network import Network
from fsljax.plugins import MissingPluginError
from fsljax.registry import Registry

Description = dict[str, Any]

# One built-in class serves several registered names. Any other module is stored under its registered name.
BACKBONE_KINDS: dict[str, type[Backbone]] = {
    "conv4": Conv4,
    "convnext": ConvNeXt,
    "resnet": ResNet,
    "resnet12": ResNet12,
    "vit": ViT,
}
# `frozen` is stored, because MAML does not adapt frozen blocks at inference.
_RUNTIME_ATTRIBUTES = ("parent", "name", "dtype", "recompute", "past_frozen")


def describe_network(network: Network) -> Description:
    return {"encoder": describe_module(network.encoder), "head": network.head and describe_module(network.head)}


def restore_network(description: Description) -> Network:
    """Invert `describe_network`. A missing attribute takes its default; an unknown key raises `UserError`."""
    check_stored_keys("network", description, ("encoder", "head"))
    head = description["head"] and _restore_module(description["head"], HEADS, {})
    return Network(restore_backbone(description["encoder"]), head)


def restore_backbone(description: Description) -> Backbone:
    return _restore_module(description, BACKBONES, BACKBONE_KINDS)


def describe_module(module: Backbone | Head) -> Description:
    """Return the kind and the attributes of `module`, and the name of its plugin if it has one."""
    description = _identify_class(module)
    for attribute in dataclasses.fields(module):
        if attribute.name in _RUNTIME_ATTRIBUTES:
            continue
        value = getattr(module, attribute.name)
        if attribute.name in ("kind", "plugin") or not _is_storable(value):
            raise UserError(
                f"Cannot store the attribute {type(module).__name__}.{attribute.name}={value!r}. Attributes must be "
                "numbers, strings, None or tuples of those, and must not be named kind or plugin."
            )
        description[attribute.name] = value
    return description


def check_stored_keys(section: str, keys: Iterable[str], known_keys: Iterable[str]) -> None:
    """Reject unknown keys in a stored description: ignoring one would load a renamed field as its default."""
    if unknown_keys := sorted(set(keys) - set(known_keys)):
        raise UserError(
            f"Unknown key {', '.join(map(repr, unknown_keys))} in the stored {section} description. The file was "
            "edited, or written by another version of fsljax or of a plugin. Open it with that version."
        )


def convert_lists_to_tuples(value: Any) -> Any:
    return tuple(map(convert_lists_to_tuples, value)) if isinstance(value, list) else value


def _is_storable(value: Any) -> bool:
    try:
        return convert_lists_to_tuples(json.loads(json.dumps(value))) == value
    except TypeError:
        return False


def _get_class(component: Any) -> type:
    """`HEADS` holds classes, and `BACKBONES` holds instances."""
    return component if isinstance(component, type) else type(component)


def _identify_class(module: Backbone | Head) -> Description:
    for kind, backbone_class in BACKBONE_KINDS.items():
        if type(module) is backbone_class:
            return {"kind": kind}
    registry: Registry[Any] = BACKBONES if isinstance(module, Backbone) else HEADS
    name = registry.find_name(lambda component: _get_class(component) is type(module))
    if name is None:
        raise UserError(
            f"The {registry.kind} class {type(module).__name__} is not registered, so a model with it could not be "
            f"loaded again. Call fsljax.register_{registry.kind}."
        )
    plugin = registry.get_entry(name).plugin
    return {"kind": name, "plugin": plugin} if plugin else {"kind": name}


def _restore_module(description: Description, registry: Registry[Any], builtin_kinds: dict[str, Any]) -> Any:
    attributes = dict(description)
    kind, plugin = attributes.pop("kind"), attributes.pop("plugin", None)
    if kind in builtin_kinds and not plugin:
        module_class = builtin_kinds[kind]
    elif kind in registry:
        module_class = _get_class(registry[kind])
    elif plugin:
        raise MissingPluginError(registry.kind, kind, plugin)
    else:
        raise UserError(f"Unknown {registry.kind} {kind!r} in a stored model. Open it with the fsljax that wrote it.")
    check_stored_keys(kind, attributes, [attribute.name for attribute in dataclasses.fields(module_class)])
    return module_class(**{name: convert_lists_to_tuples(value) for name, value in attributes.items()})
