"""Learnt heads, one per file, under the protocol `Head`."""

import dataclasses
from collections.abc import Mapping

from fsljax.errors import UserError
from fsljax.fields import NON_NEGATIVE, UNBOUNDED, Field, Fields, Range, get_declared_fields
from fsljax.heads.anil import ANIL
from fsljax.heads.base import Head
from fsljax.heads.feat import FEAT
from fsljax.heads.frn import FRN
from fsljax.heads.maml import MAML
from fsljax.heads.matching import Matching
from fsljax.heads.meta_baseline import MetaBaseline
from fsljax.heads.projector import Projector
from fsljax.heads.protonet import ProtoNet
from fsljax.heads.proxies import CosineHead, LinearHead
from fsljax.heads.r2d2 import R2D2
from fsljax.heads.relation import Relation
from fsljax.heads.renet.cca import CCA
from fsljax.heads.renet.cross_attention import CAA, CSA
from fsljax.heads.renet.head import RENET_FIELDS, RENet
from fsljax.heads.renet.scr import SCR
from fsljax.registry import Registry

__all__ = ["CAA", "CCA", "CSA", "SCR", "CosineHead", "Head", "LinearHead", "RENet"]

HEADS = Registry[type[Head]]("head")


def register_head(name: str, head: type[Head], fields: Mapping[str, Field] | None = None) -> None:
    """Make a head available as `model.head`, `episodic.classifier`, `renet.head` or `moco.head`.

    Which of these accept it depends on the methods of `Head` that it overrides. If it overrides `predict`, a model
    that was trained with it also has the classifier `name`.

    Args:
        name: What those config fields take.
        head: A subclass of `Head`.
        fields: Config fields, each of which sets the attribute that the last part of its key names. The default is
            `NAME.ATTRIBUTE` for each attribute that has a default value.
    """
    if not (isinstance(head, type) and issubclass(head, Head)):
        raise UserError(f"The head {name!r} must be a subclass of fsljax.heads.Head, not {head!r}.")
    HEADS.register(name, head, _get_attribute_fields(head, name, UNBOUNDED) if fields is None else fields)


def _get_attribute_fields(head: type[Head], section: str, limits: Range = NON_NEGATIVE) -> Fields:
    base_attributes = [attribute.name for attribute in dataclasses.fields(Head)]
    return get_declared_fields(head, f"{section}.", limits, exclude=base_attributes)


register_head("cosine", CosineHead, _get_attribute_fields(CosineHead, "model"))
register_head("linear", LinearHead)
register_head("projector", Projector, {})
register_head("renet", RENet, RENET_FIELDS)
for _name, _head in {
    "protonet": ProtoNet,
    "matching": Matching,
    "relation": Relation,
    "r2d2": R2D2,
    "maml": MAML,
    "anil": ANIL,
    "meta_baseline": MetaBaseline,
    "feat": FEAT,
    "frn": FRN,
}.items():
    register_head(_name, _head, _get_attribute_fields(_head, "episodic"))
