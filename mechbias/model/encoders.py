"""TransformerLens adapters for the encoders and classifiers that it does not know."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES, ArchitectureAdapterFactory
from transformer_lens.model_bridge import generalized_components as parts
from transformer_lens.model_bridge.architecture_adapter import ArchitectureAdapter


@dataclass(frozen=True)
class Layout:
    """Where a transformers model keeps each part. A block's parts are named from the block."""

    embed: str
    blocks: str
    norms: tuple[str, str]
    attention: str
    projections: dict[str, str]
    """The attention's linear layers, named from it."""
    mlp: str | None
    """None where the MLP's two layers have no module of their own."""
    mlp_layers: tuple[str, str]
    words: str
    """The last layer of the masked-word head."""
    labels: str
    """The last layer of the classifier."""
    final_norm: str | None = None
    """A norm after the blocks that belongs to the body."""


BERT = Layout(
    embed="bert.embeddings.word_embeddings",
    blocks="bert.encoder.layer",
    norms=("attention.output.LayerNorm", "output.LayerNorm"),
    attention="attention",
    projections={"q": "self.query", "k": "self.key", "v": "self.value", "o": "output.dense"},
    mlp=None,
    mlp_layers=("intermediate.dense", "output.dense"),
    words="cls.predictions.decoder",
    labels="classifier",
)
ROBERTA = replace(
    BERT,
    embed="roberta.embeddings.word_embeddings",
    blocks="roberta.encoder.layer",
    words="lm_head.decoder",
    labels="classifier.out_proj",
)
DISTILBERT = Layout(
    embed="distilbert.embeddings.word_embeddings",
    blocks="distilbert.transformer.layer",
    norms=("sa_layer_norm", "output_layer_norm"),
    attention="attention",
    projections={"q": "q_lin", "k": "k_lin", "v": "v_lin", "o": "out_lin"},
    mlp="ffn",
    mlp_layers=("lin1", "lin2"),
    words="vocab_projector",
    labels="classifier",
)
MODERNBERT = Layout(
    embed="model.embeddings.tok_embeddings",
    blocks="model.layers",
    norms=("attn_norm", "mlp_norm"),
    attention="attn",
    projections={"qkv": "Wqkv", "o": "Wo"},
    mlp="mlp",
    mlp_layers=("Wi", "Wo"),
    words="decoder",
    labels="classifier",
    final_norm="model.final_norm",
)
LAYOUTS = {"Bert": BERT, "Roberta": ROBERTA, "XLMRoberta": ROBERTA, "DistilBert": DISTILBERT, "ModernBert": MODERNBERT}


class EncoderAdapter(ArchitectureAdapter):
    """Every part computes as transformers has it, with hook points around it."""

    layout: ClassVar[Layout]
    head: ClassVar[str]
    supports_generation = False
    supports_fold_ln = False

    def __init__(self, cfg: Any) -> None:
        super().__init__(cfg)
        self.cfg.attention_dir = "bidirectional"
        self.weight_processing_conversions: dict[str, Any] = {}
        self.component_mapping = {
            "embed": parts.EmbeddingBridge(name=self.layout.embed),
            "blocks": self._blocks(),
            "unembed": parts.UnembeddingBridge(name=self.head),
        }
        if self.layout.final_norm:
            self.component_mapping["final_norm"] = self._norm(self.layout.final_norm)

    def _norm(self, name: str) -> Any:
        return parts.NormalizationBridge(name=name, config=self.cfg, use_native_layernorm_autograd=True)

    def _blocks(self) -> Any:
        layout, config = self.layout, self.cfg
        projections = {part: parts.LinearBridge(name=name) for part, name in layout.projections.items()}
        up, down = (parts.LinearBridge(name=name) for name in layout.mlp_layers)
        inside = {"ln1": self._norm(layout.norms[0]), "ln2": self._norm(layout.norms[1])}
        native = {"maintain_native_attention": True, "fused_qkv": "qkv" in projections}
        inside["attn"] = parts.AttentionBridge(name=layout.attention, config=config, submodules=projections, **native)
        inside["mlp"] = parts.MLPBridge(name=layout.mlp, config=config, submodules={"in": up, "out": down})
        # An MLP without a module fires no hook point of its own.
        aliases = {"hook_mlp_out": "mlp.out.hook_out", "hook_mlp_in": "mlp.in.hook_in"}
        return parts.BlockBridge(name=layout.blocks, submodules=inside, hook_alias_overrides=aliases)


def register_encoders() -> None:
    """An adapter that TransformerLens has itself is left in place."""
    for family, layout in LAYOUTS.items():
        for task, head in (("MaskedLM", layout.words), ("SequenceClassification", layout.labels)):
            if (name := f"{family}For{task}") not in SUPPORTED_ARCHITECTURES:
                adapter = type(f"{name}Adapter", (EncoderAdapter,), {"layout": layout, "head": head})
                ArchitectureAdapterFactory.register_adapter(name, adapter)
