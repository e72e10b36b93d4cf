"""Networks from images to features, one architecture per file."""

import dataclasses
from collections.abc import Mapping

from ml_collections import ConfigDict

from fsljax.backbones import convnext, resnet, vit_configs
from fsljax.backbones.base import Backbone, Features, Reader
from fsljax.backbones.conv4 import Conv4
from fsljax.backbones.convnext import ConvNeXt
from fsljax.backbones.resnet import ResNet
from fsljax.backbones.resnet12 import ResNet12
from fsljax.backbones.vit import ViT
from fsljax.errors import UserError
from fsljax.fields import UNBOUNDED, Field, get_declared_fields
from fsljax.registry import Registry

__all__ = ["Backbone", "Conv4", "ConvNeXt", "Features", "ResNet", "ResNet12", "ViT"]

BACKBONES = Registry[Backbone]("backbone")
# Each recognises some of the hub's models by their config.json.
PRETRAINED: tuple[Reader, ...] = (
    vit_configs.read_dinov2_config,
    vit_configs.read_transformers_vit_config,
    vit_configs.read_siglip_config,
    vit_configs.read_timm_vit_config,
    resnet.read_timm_resnet_config,
    resnet.read_transformers_resnet_config,
    convnext.read_timm_convnext_config,
    convnext.read_transformers_convnext_config,
)


def register_backbone(
    name: str, backbone: Backbone | type[Backbone], fields: Mapping[str, Field] | None = None
) -> None:
    """Make a backbone available as `model.backbone`.

    Args:
        name: What `model.backbone` takes.
        backbone: An instance of a `Backbone` subclass, or the class if its attributes all have defaults.
        fields: Config fields, of which `NAME.ATTRIBUTE` sets that attribute. By default there is one for each
            attribute, unless the backbone extends a built-in architecture, whose `model.*` fields it then has.
    """
    instance = backbone() if isinstance(backbone, type) else backbone
    if not isinstance(instance, Backbone):
        raise UserError(f"The backbone {name!r} must extend fsljax.backbones.Backbone, but is a {type(instance)}.")
    if fields is None and not instance.fields:
        base_attributes = [attribute.name for attribute in dataclasses.fields(Backbone)]
        declared = get_declared_fields(type(instance), limits=UNBOUNDED, exclude=base_attributes)
        fields = {
            f"{name}.{attribute}": dataclasses.replace(field, default=getattr(instance, attribute))
            for attribute, field in declared.items()
        }
    BACKBONES.register(name, instance, {**instance.fields, **(fields or {})})


def create_backbone(config: ConfigDict) -> Backbone:
    """Return the backbone that `config.model.backbone` names, with its fields applied."""
    name = config.model.backbone
    own_keys = [key for key in BACKBONES.get_entry(name).fields if key.startswith(f"{name}.")]
    attributes = {key.removeprefix(f"{name}."): config[key] for key in own_keys}
    return BACKBONES[name].clone(**attributes).configure(config.model)


register_backbone("conv4", Conv4())
register_backbone("conv4_unpooled", Conv4(pools=2))  # the Relation Network's
register_backbone("conv4_joined", Conv4(joined=True))  # R2D2's
register_backbone("resnet12", ResNet12())
register_backbone("resnet12_unpooled", ResNet12(last_pool=False))
# Multiples of 32 fill a CPU's vector registers, and the first block, on the largest map, costs the most there.
register_backbone("resnet12_slim", ResNet12(widths=(32, 96, 192, 384)))
register_backbone("resnet18", ResNet())
register_backbone("resnet18_imagenet", ResNet(imagenet_stem=True))
register_backbone(
    "resnet50", ResNet(widths=(256, 512, 1024, 2048), depths=(3, 4, 6, 3), bottleneck=True, imagenet_stem=True)
)
register_backbone("vit_small", ViT())
