"""Save seeded MMSegmentation checkpoints and their outputs, for compare_mmseg.py.

MMSEG_PYTHON scripts/mmseg_reference.py OUTPUT_DIRECTORY full|small
"""

import sys
import types
from pathlib import Path
from typing import Any

import numpy as np
import torch

# mmcv-lite has no compiled operators, and these models use none.
sys.modules["mmcv.ops"] = operators = types.ModuleType("mmcv.ops")
for name in ("point_sample", "sigmoid_focal_loss", "CrissCrossAttention", "PSAMask"):
    setattr(operators, name, None)

import mmseg  # noqa: E402
from mmengine import Config, MessageHub  # noqa: E402
from mmengine.model import revert_sync_batchnorm  # noqa: E402
from mmengine.runner import save_checkpoint  # noqa: E402
from mmseg.registry import DATASETS, MODELS  # noqa: E402
from mmseg.utils import register_all_modules  # noqa: E402

CONFIGS = (
    "segformer/segformer_mit-b0_8xb2-160k_ade20k-512x512",
    "segformer/segformer_mit-b2_8xb1-160k_cityscapes-1024x1024",
    "setr/setr_vit-l_naive_8xb2-160k_ade20k-512x512",
    "setr/setr_vit-l_pup_8xb1-80k_cityscapes-768x768",
    "setr/setr_vit-l_mla_8xb2-160k_ade20k-512x512",
)


def shrink_config(model: Any) -> None:
    """Narrow the ViT in the config `model`, keeping its depth, and make its windows small."""
    if model.backbone.type == "VisionTransformer":
        model.backbone.update(embed_dims=128, num_heads=2)
        if "neck" in model:
            model.neck.in_channels = [128] * 4
        else:
            for head in (model.decode_head, *model.auxiliary_head):
                head.in_channels = 128
    if model.test_cfg.mode == "slide":
        model.test_cfg.update(crop_size=(128, 160), stride=(96, 96))


def build_random_model(config: Any) -> Any:
    """Randomize every weight, bias and statistic, so that swapped tensors change the logits."""
    config.model.pretrained = config.model.backbone.init_cfg = None
    model = revert_sync_batchnorm(MODELS.build(config.model)).eval()
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if tensor.ndim in (2, 4):
            tensor.normal_(0, tensor[0].numel() ** -0.5)
        elif name.endswith(("running_var", "weight")):
            tensor.uniform_(0.5, 1.5)
        else:
            tensor.normal_(0, 0.2)
    return model


def run_inference(model: Any, image: Any, method: Any) -> Any:
    batch = {"inputs": [torch.from_numpy(image).permute(2, 0, 1)]}
    shapes = [{"img_shape": image.shape[:2], "ori_shape": image.shape[:2]}]
    return method(model.data_preprocessor(batch)["inputs"], shapes)[0].numpy()


@torch.no_grad()
def write_reference(name: str, output_directory: Path, is_small: bool) -> None:
    config = Config.fromfile(Path(mmseg.__file__).parent / ".mim" / "configs" / f"{name}.py")
    rng = np.random.default_rng(0)
    image, frame = (rng.integers(256, size=(192, w, 3), dtype=np.uint8) for w in (256, 360))
    if is_small:
        shrink_config(config.model)
        config.test_dataloader.dataset.pipeline[1].scale = (2048, len(frame))
    model, dataset = build_random_model(config), DATASETS.get(config.dataset_type).METAINFO

    # Like mmengine's runner, this pickles mmengine objects beside the weights.
    hub = MessageHub.get_instance(name)
    hub.update_scalar("train/loss", np.float64(1.5))
    hub.update_info("config", config.model)
    meta = {"cfg": config.pretty_text, "dataset_meta": dataset}
    path = output_directory / f"{Path(name).name}.pth"
    content = {"meta": meta, "state_dict": model.state_dict(), "message_hub": hub.state_dict()}
    save_checkpoint(content, str(path))

    counted_weights = (
        w for name, w in model.named_parameters() if not name.startswith("auxiliary")
    )
    expected = {
        "image": image,
        "logits": run_inference(model, image, model.whole_inference),
        "classes": [name.strip() for name in dataset["classes"]],
        "params": sum(weight.numel() for weight in counted_weights),
    }
    if is_small and config.model.test_cfg.mode == "slide":
        expected |= {
            "frame": frame,
            "sliding_window_mask": run_inference(model, frame, model.slide_inference).argmax(0),
        }
    np.savez(path.with_suffix(".npz"), **expected)


register_all_modules()
torch.manual_seed(0)
for name in CONFIGS:
    write_reference(name, Path(sys.argv[1]), sys.argv[2] == "small")
