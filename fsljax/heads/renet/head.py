"""RENet and its CSA and CAA variants. Every module can be switched off; with none, this is R12-proto."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from fsljax.backbones.base import Backbone, Features, Images, average_pool
from fsljax.classifiers.base import State
from fsljax.classifiers.episode import ROUNDING_TOLERANCE, Labels, Logits, normalize_labels
from fsljax.errors import UserError
from fsljax.fields import COUNT, POSITIVE, Field, OnlyIf
from fsljax.heads.base import EpisodeOutput, Head, Inputs
from fsljax.heads.renet.cca import CCA
from fsljax.heads.renet.cross_attention import VARIANTS, CrossAttention
from fsljax.heads.renet.scr import SCR
from fsljax.nn.layers import l2_normalize

LOGIT_TEMPERATURE = 0.2
RENET_FIELDS = {
    "renet.scr": Field(True),
    "renet.cca": Field(True),
    "renet.cross": Field("none", ("none", *VARIANTS)),
    "renet.hidden": Field(64, COUNT),
    "renet.attention_temperature": Field(5.0, POSITIVE, OnlyIf("renet.cca")),
}
_PSEUDO_LABEL_COUNTS = (35, 70)  # of every 75 queries, in each transductive round
_MAX_POSITION_PAIRS = 2048 * 25**2  # in one chunk of queries


class Match(NamedTuple):
    """The scores of queries against a support set. Compiled code computes only the fields that its caller reads."""

    logits: Float[Array, "... q way"]
    position_logits: Float[Array, "... q way h w"]
    support_attention: Float[Array, "... q s h w"]
    query_attention: Float[Array, "... q s h w"]


class RENet(Head):
    """RENet's head (Kang and others, 2021): SCR on each map, then CCA between each query and each support image.

    Attributes:
        use_scr: Whether to apply `SCR`.
        use_cca: Whether to apply `CCA`.
        cross: "none", "unscaled", "csa" or "caa".
        merge_shots: Whether a class is the mean of its backbone maps. Otherwise each support image attends separately.
        attention_temperature: The temperature of CCA's softmax.
        hidden: The number of channels inside the modules.
    """

    use_scr: bool = True
    use_cca: bool = True
    cross: str = "none"
    merge_shots: bool = False
    attention_temperature: float = 5.0
    hidden: int = 64

    classifier_name: ClassVar[str] = "attention"
    pairwise: ClassVar[bool] = True

    @classmethod
    def from_fields(cls, values: Mapping[str, Any]) -> Self:
        attributes = dict(values)
        head = cls(use_scr=attributes.pop("scr"), use_cca=attributes.pop("cca"), **attributes)
        if head.cross != "none" and not head.use_cca:
            raise UserError(f"renet.cross={head.cross} needs CCA's attention. Set renet.cca=True or renet.cross=none.")
        return head

    def setup(self) -> None:
        self.scr = SCR(self.hidden)
        self.cca = CCA(self.hidden, self.attention_temperature)

    def apply_scr(self, maps: Float[Array, "... h w c"], train: bool = False) -> Float[Array, "... h w c"]:
        return self.scr(maps, train) if self.use_scr else maps

    def center_channels(self, maps: Float[Array, "... h w c"]) -> Float[Array, "... h w c"]:
        """Subtract the mean over channels at each position, which is CCA's first step."""
        return (maps - maps.mean(-1, jnp.float32, keepdims=True)).astype(maps.dtype) if self.use_cca else maps

    @nn.compact
    def match(
        self,
        support: Float[Array, "... s h w c"],
        class_weights: Float[Array, "s way"],
        queries: Float[Array, "... q h w c"],
        train: bool = False,
        recompute: bool = False,
    ) -> Match:
        """Score the outputs of `apply_scr`. `class_weights` holds each support map's weight in its class mean."""
        support, queries = self.center_channels(support), self.center_channels(queries)
        if self.use_cca:
            support_attention, query_attention = self.cca(support, queries, train)
        else:
            support_attention = query_attention = jnp.ones((*queries.shape[:-3], *support.shape[-4:-1]))
        position_count = support.shape[-3] * support.shape[-2]
        query_weights = jnp.einsum("...qshw,sk->...qkhw", query_attention, class_weights)
        support_weights = support_attention[..., None, :, :, :] * class_weights.T[:, :, None, None]
        prototypes = jnp.einsum("...qkshw,...shwc->...qkc", support_weights, support) / position_count
        query_vectors = jnp.einsum("...qkhw,...qhwc->...qkc", query_weights, queries) / position_count
        query_maps = query_weights[..., None] * queries[..., None, :, :, :]
        if self.cross != "none":
            module = nn.remat(CrossAttention, static_argnums=(5,)) if recompute else CrossAttention
            cross_attention = module(self.cross, self.hidden, name="cross_attention")
            residual = cross_attention(support, queries, support_attention, query_attention, train)
            residual = jnp.einsum("...qshwc,sk->...qkhwc", residual, class_weights)
            prototypes += average_pool(residual)
            query_vectors += average_pool(residual)
            query_maps += residual
        prototypes = l2_normalize(prototypes)
        logits = jnp.sum(prototypes * l2_normalize(query_vectors), axis=-1)
        position_logits = jnp.sum(prototypes[..., None, None, :] * l2_normalize(query_maps), axis=-1)
        return Match(
            logits / LOGIT_TEMPERATURE, position_logits / LOGIT_TEMPERATURE, support_attention, query_attention
        )

    def extract_features(self, backbone: Backbone, images: Images, train: bool) -> Features:
        features = backbone(images, train)
        maps = self.apply_scr(features.map, train)
        return features._replace(map=maps, pooled=average_pool(maps))

    def encode(self, backbone: Backbone, images: Images, train: bool) -> Float[Array, "n 2 h w c"]:
        """Return each image's backbone map and its SCR map."""
        maps = backbone(images, train).map
        return jnp.stack([maps, self.apply_scr(maps, train)], axis=1).astype(jnp.float32)

    @staticmethod
    def pool(inputs: Any) -> Any:
        return inputs[:, 1].mean(axis=(1, 2))

    def adapt(self, backbone: Backbone, support: Inputs, labels: Labels) -> State:
        """Return the SCR maps of the support images or of the class means, and their weights in each class."""
        if self.merge_shots:
            return self._merge_shots(backbone, support, labels)
        return support[:, 1].astype(backbone.activation_dtype), normalize_labels(labels)

    def predict(self, backbone: Backbone, state: State, queries: Inputs, train: bool) -> Logits:
        support, class_weights = state
        head, variables = self.unbind()  # `lax.map` cannot call a bound module

        def compute_logits(maps: Array) -> Logits:
            match: Any = head.apply(variables, support, class_weights, maps, method="match")
            return match.logits

        maps = queries[:, 1].astype(backbone.activation_dtype)
        support_size, height, width, _ = support.shape
        chunk_size = max(_MAX_POSITION_PAIRS // (support_size * (height * width) ** 2), 1)
        if len(queries) <= chunk_size:
            return compute_logits(maps)
        return jax.lax.map(lambda query: compute_logits(query[None])[0], maps, batch_size=chunk_size)

    def predict_transductive(self, backbone: Backbone, support: Inputs, labels: Labels, queries: Inputs) -> Logits:
        """Twice, add the most confident queries to the original support set and rescore (Hou and others, 2019)."""
        logits = self.predict(backbone, self.adapt(backbone, support, labels), queries, False)
        inputs = jnp.concatenate([support, queries])
        for count_per_75 in _PSEUDO_LABEL_COUNTS:
            count = len(queries) * count_per_75 // 75
            if not count:
                continue
            confidence = logits.max(axis=1)
            is_selected = confidence >= jax.lax.top_k(confidence, count)[0][-1] - ROUNDING_TOLERANCE
            pseudo_labels = jax.nn.one_hot(logits.argmax(axis=1), labels.shape[1]) * is_selected[:, None]
            state = self._merge_shots(backbone, inputs, jnp.concatenate([labels, pseudo_labels]))
            logits = self.predict(backbone, state, queries, False)
        return logits

    def run_episodes(
        self, backbone: Backbone, images: Images, support_labels: Labels, query_labels: Int[Array, " q"], train: bool
    ) -> EpisodeOutput:
        """Score all episodes at once, so that they share the batch statistics."""
        support_size, way = support_labels.shape
        maps = backbone(images, train).map
        maps = maps.reshape(-1, support_size + len(query_labels), *maps.shape[1:])
        class_weights = normalize_labels(support_labels)
        if self.merge_shots:
            means = jnp.einsum("sk,eshwc->ekhwc", class_weights, maps[:, :support_size]).astype(maps.dtype)
            maps = jnp.concatenate([means, maps[:, support_size:]], axis=1)
            class_weights = jnp.eye(way)
        support, queries = jnp.split(self.apply_scr(maps, train), [len(class_weights)], axis=1)
        match = self.match(support, class_weights, queries, train, backbone.recompute)
        features = average_pool(self.center_channels(queries))
        class_logits = self.compute_class_logits(features) if self.class_count else None
        loss = -(jax.nn.one_hot(query_labels, way) * nn.log_softmax(match.logits)).sum(axis=-1).mean()
        return EpisodeOutput(loss, match.logits, features, class_logits, match.position_logits)

    def _merge_shots(self, backbone: Backbone, support: Inputs, labels: Labels) -> State:
        dtype = backbone.activation_dtype
        means = jnp.einsum("sk,shwc->khwc", normalize_labels(labels), support[:, 0].astype(dtype)).astype(dtype)
        return self.apply_scr(means), jnp.eye(len(means))
