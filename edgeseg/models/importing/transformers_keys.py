"""The state_dict keys of transformers models.

A mapping that ends in _5 gives the module names of transformers 5, which differ from the keys that
`save_pretrained` writes.
"""

from edgeseg.models.importing.key_mapping import KeyMapping

_PROJECTIONS: KeyMapping = (
    (r"attention\.(?:self|attention)\.(q|k|v)[a-z]+", r"attention.\1_proj"),
    (r"attention\.output\.dense", "attention.o_proj"),
)
_MIX_FFN: KeyMapping = (
    (r"\.attention_norm\.", ".layer_norm_1."),
    (r"\.ffn_norm\.", ".layer_norm_2."),
    (r"ffn\.expand", "mlp.dense1"),
    (r"ffn\.depthwise", "mlp.dwconv.dwconv"),
    (r"ffn\.reduce", "mlp.dense2"),
)

SEGFORMER: KeyMapping = (
    (r"stages\.(\d)\.patches\.conv", r"patch_embeddings.\1.proj"),
    (r"stages\.(\d)\.patches\.norm", r"patch_embeddings.\1.layer_norm"),
    (r"stages\.(\d)\.norm", r"layer_norm.\1"),
    (r"stages\.(\d)\.blocks", r"block.\1"),
    (r"attention\.(query|key|value)", r"attention.self.\1"),
    (r"attention\.output", "attention.output.dense"),
    (r"shrink\.conv", "attention.self.sr"),
    (r"shrink\.norm", "attention.self.layer_norm"),
    *_MIX_FFN,
    (r"^decoder\.levels\.(\d)", r"decode_head.linear_c.\1.proj"),
    (r"^decoder\.fuse\.linear", "decode_head.linear_fuse"),
    (r"^decoder\.fuse\.norm", "decode_head.batch_norm"),
    (r"^decoder\.", "decode_head."),
)
SEGFORMER_5: KeyMapping = (
    *SEGFORMER,
    (r"encoder\.(patch_embeddings|layer_norm)\.(\d)", r"stages.\2.\1"),
    (r"encoder\.block\.(\d)", r"stages.\1.blocks"),
    *_PROJECTIONS,
    (r"self\.sr", "sequence_reduction.sequence_reduction"),
    (r"self\.layer_norm", "sequence_reduction.layer_norm"),
    (r"mlp\.dense", "mlp.fc"),
    ("layer_norm_1", "layernorm_before"),
    ("layer_norm_2", "layernorm_after"),
    ("linear_c", "linear_projections"),
)

PVT_V2: KeyMapping = (
    (r"\.stages\.", ".layers."),
    (r"patches\.conv", "patch_embedding.proj"),
    (r"patches\.norm", "patch_embedding.norm"),
    (r"attention\.output", "attention.proj"),
    (r"shrink\.conv", "attention.spatial_reduction"),
    (r"shrink\.norm", "attention.norm"),
    (r"\.norm\.", ".layer_norm."),
    *_MIX_FFN,
)

RESNET: KeyMapping = (
    (r"^encoder\.stem", "embedder.embedder"),
    (r"stages\.(\d)\.", r"stages.\1.layers."),
    (r"\.branch\.", ".layer."),
    (r"\.conv\.", ".convolution."),
    (r"\.norm\.", ".normalization."),
)

_COMMON_VIT: KeyMapping = (
    (r"^encoder\.patches", "embeddings.patch_embeddings.projection"),
    (r"^encoder\.positions\.table", "embeddings.position_embeddings"),
    (r"^encoder\.positions\.class_token", "embeddings.cls_token"),
    (r"^encoder\.norm", "layernorm"),
    (r"\.blocks\.", ".layer."),
    (r"attention\.(query|key|value)", r"attention.attention.\1"),
    (r"attention\.output", "attention.output.dense"),
)
VIT: KeyMapping = (
    *_COMMON_VIT,
    ("attention_norm", "layernorm_before"),
    ("ffn_norm", "layernorm_after"),
    (r"ffn\.expand", "intermediate.dense"),
    (r"ffn\.reduce", "output.dense"),
)
VIT_5: KeyMapping = (
    *VIT,
    (r"encoder\.layer\.", "layers."),
    *_PROJECTIONS,
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
)
DINOV2: KeyMapping = (
    *_COMMON_VIT,
    ("attention_norm", "norm1"),
    ("ffn_norm", "norm2"),
    (r"attention_scale\.weight", "layer_scale1.lambda1"),
    (r"ffn_scale\.weight", "layer_scale2.lambda1"),
    (r"ffn\.expand", "mlp.fc1"),
    (r"ffn\.reduce", "mlp.fc2"),
)

_MAPPINGS_BY_MODEL_TYPE = {
    "segformer": (SEGFORMER, SEGFORMER_5),
    "pvt_v2": (PVT_V2,),
    "resnet": (RESNET,),
    "vit": (VIT, VIT_5),
    "dinov2": (DINOV2, (*DINOV2, *_PROJECTIONS)),
}


def list_key_mappings(model_type: str) -> list[KeyMapping]:
    """Return each version's mapping for `model_type`, with and without a task model's prefix."""
    prefix: KeyMapping = ((r"^(?!decode_head)", f"{model_type}."),)
    return [
        mapping + prefix_mapping
        for mapping in _MAPPINGS_BY_MODEL_TYPE[model_type]
        for prefix_mapping in (prefix, ())
    ]
