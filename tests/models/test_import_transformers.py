import json
import socket
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers

from edgeseg import EdgesegError, Size
from edgeseg.data.labels import camvid
from edgeseg.models.builder import ModelBuilder
from edgeseg.models.checkpoint import load_checkpoint, save_checkpoint
from edgeseg.models.importing.hub import ModelRepository, is_hub_id
from edgeseg.models.loading import load_network
from tests.support.networks import generate_random_images, randomize_parameters

IMAGES = generate_random_images(Size(96, 64))
SMALL_SIZES = {"depths": [1, 2, 1, 1], "hidden_sizes": [16, 32, 80, 128]}
WEIGHTS_PATH = Path("model/model.safetensors")


def save_segformer(names=camvid.CLASSES, **options):
    config = transformers.SegformerConfig(
        **SMALL_SIZES, decoder_hidden_size=32, id2label=dict(enumerate(names))
    )
    model = randomize_parameters(transformers.SegformerForSemanticSegmentation(config))
    model.save_pretrained("model", **options)
    return model


def normalize_images(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)):
    return ((IMAGES.flip(-1) / 255 - torch.tensor(mean)) / torch.tensor(std)).permute(0, 3, 1, 2)


def update_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


@pytest.mark.parametrize("weight_format", ["old names", "current names", "bin", "shards"])
@torch.no_grad()
def test_segformer_logits_match_transformers(weight_format):
    model = save_segformer(max_shard_size="1MB" if weight_format == "shards" else "1GB")
    if weight_format == "old names":
        assert "decode_head.linear_c.0.proj.weight" in safetensors.torch.load_file(WEIGHTS_PATH)
    elif weight_format == "current names":
        assert "decode_head.linear_projections.0.proj.weight" in model.state_dict()
        safetensors.torch.save_file(model.state_dict(), WEIGHTS_PATH)
    elif weight_format == "bin":
        torch.save(safetensors.torch.load_file(WEIGHTS_PATH), "model/pytorch_model.bin")
        WEIGHTS_PATH.unlink()
    else:
        assert not WEIGHTS_PATH.exists()
    network = load_network("model")
    torch.testing.assert_close(network(IMAGES), model(normalize_images()).logits, atol=1e-4, rtol=0)
    assert network.metadata.classes == camvid.CLASSES


@torch.no_grad()
def test_processor_config_sets_size_and_normalization():
    model, mean, std = save_segformer(), (0.1, 0.5, 0.3), (0.4, 0.2, 0.3)
    processor = {"image_mean": mean, "image_std": std, "size": {"height": 64, "width": 96}}
    Path("model/preprocessor_config.json").write_text(json.dumps(processor))
    network = load_network("segformer_b0", "model")
    assert network.metadata.size == (96, 64)
    torch.testing.assert_close(
        network(IMAGES), model(normalize_images(mean, std)).logits, atol=1e-4, rtol=0
    )


@torch.no_grad()
def test_one_sigmoid_output_becomes_two_classes():
    model, network = save_segformer(["crack"]), load_network("model")
    assert network.metadata.classes == ("background", "crack")
    torch.testing.assert_close(
        network(IMAGES).softmax(1)[:, 1:], model(normalize_images()).logits.sigmoid()
    )


def test_class_names_are_sanitized_and_distinct():
    save_segformer(["bed ", "screen", "screen", "LABEL_3", "a\x1b[2Jb"])
    assert load_network("model").metadata.classes == (
        "bed",
        "screen",
        "screen_2",
        "class_3",
        "a[2Jb",
    )


@pytest.mark.slow
def test_eval_export_and_train_keep_imported_terms(cli, synthetic_dataset):
    save_segformer()
    Path("model/preprocessor_config.json").write_text('{"size": 64}')
    scored = cli("eval", "--model", "model", "--data", synthetic_dataset, "--json").json
    exported = cli("export", "--model", "model", "--json").json
    rescored = cli("eval", "--model", exported["path"], "--data", synthetic_dataset, "--json").json
    assert rescored["miou"] == pytest.approx(scored["miou"], abs=0.05)
    options = ["--data", synthetic_dataset, "--out", "run", "--steps", 1, "--batch", 2, "--json"]
    tuned = cli("train", "--model", "model", *options).json
    assert all("non-commercial" in report["terms"] for report in (scored, exported, tuned))


@pytest.mark.parametrize(
    ("name", "tensor", "expected_message"),
    [
        ("segformer.encoder.block.1.1.mlp.dense1.bias", None, "is missing"),
        ("decode_head.linear_fuse.weight", torch.ones(32, 64, 1, 1), "has shape"),
        ("segformer.encoder.block.0.1.mlp.dense1.bias", torch.ones(3), "is not part of"),
    ],
)
def test_invalid_tensor_error_uses_checkpoint_key(cli, name, tensor, expected_message):
    save_segformer()
    tensors = safetensors.torch.load_file(WEIGHTS_PATH) | {name: tensor}
    safetensors.torch.save_file({k: v.clone() for k, v in tensors.items() if v is not None}, "new")
    Path("new").replace(WEIGHTS_PATH)
    assert f"{name} {expected_message}" in cli("export", "--model", "model").error


@pytest.mark.parametrize(
    ("corrupt", "expected_message"),
    [
        (lambda: update_json("model/config.json", hidden_act="relu"), "hidden_act = relu"),
        (lambda: update_json("model/config.json", model_type="swin"), "of the type 'swin'"),
        (
            lambda: update_json("model/config.json", id2label={"1": "a", "2": "b"}),
            "lack the entry '0'",
        ),
        (lambda: Path("model/config.json").write_text("{"), "is not JSON"),
        (lambda: Path("model/config.json").unlink(), "has no config.json"),
        (lambda: WEIGHTS_PATH.unlink(), "has no weights"),
        (
            lambda: WEIGHTS_PATH.write_text("version https://git-lfs.github.com/spec/v1"),
            "is corrupt",
        ),
    ],
)
def test_invalid_model_directory_is_rejected(cli, corrupt, expected_message):
    save_segformer()
    corrupt()
    assert expected_message in cli("info", "model").error


def test_mistyped_path_is_not_hub_id():
    Path("runs").mkdir()
    assert is_hub_id("nvidia/segformer-b0-finetuned-ade-512-512")
    assert not any(map(is_hub_id, ["runs/frist", "run/best.pth", "/a/b", "./b", "a/b/c", "b"]))


@pytest.fixture
def hub_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


@pytest.mark.parametrize("is_sharded", [False, True])
def test_cached_bin_weights_open_offline(hub_cache, monkeypatch, is_sharded):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository, commit = hub_cache / "models--example--road", "a" * 40
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    with pytest.raises(EdgesegError, match=r"model\.safetensors cannot be fetched"):
        ModelRepository("example/road").read_tensors()
    file_name = "shard.bin" if is_sharded else "pytorch_model.bin"
    torch.save({"bias": torch.tensor([1.0, 2.0])}, snapshot / file_name)
    if is_sharded:
        index = {"weight_map": {"bias": file_name}}
        (snapshot / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    assert ModelRepository("example/road").read_tensors()["bias"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("error_code", "expected"), [("GatedRepo", "is a gated model"), ("RepoNotFound", "private")]
)
def test_unauthorized_download_says_to_log_in(cli, hub_cache, monkeypatch, error_code, expected):
    class UnauthorizedHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response_only(401)
            self.send_header("X-Error-Code", error_code)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), UnauthorizedHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        download = partial(huggingface_hub.hf_hub_download, endpoint=endpoint, token=False)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        message = cli("info", "example/road").error
        server.shutdown()
    assert expected in message
    assert "hf auth login" in message


def assert_same_features(builder, reference):
    network = builder.build_network(builder.build_metadata())
    images = torch.randn(1, 3, *network.config.get_nearest_size((128, 192)))
    is_vit = reference.config.model_type == "vit"
    with torch.no_grad():
        actual = network.encoder(images.permute(0, 2, 3, 1))[-1]
        expected = reference(images, **{"interpolate_pos_encoding": True} if is_vit else {})[0]
    expected = (
        expected.permute(0, 2, 3, 1)
        if expected.ndim == 4
        else expected[:, 1:].reshape(actual.shape)
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    return network


VIT_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.mark.parametrize("names", ["old", "current"])
@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("sasformer_b0", transformers.SegformerConfig(**SMALL_SIZES)),
        ("sasformer_b0", transformers.PvtV2Config(**SMALL_SIZES)),
        ("segformer_b0", transformers.ResNetConfig(**SMALL_SIZES, layer_type="basic")),
        ("setr_naive_s", transformers.ViTConfig(**VIT_SIZES, intermediate_size=48)),
        ("setr_mla_s", transformers.Dinov2Config(**VIT_SIZES)),
    ],
    ids=lambda value: getattr(value, "model_type", value),
)
def test_encoder_features_match_transformers(architecture, config, names):
    model = randomize_parameters(transformers.AutoModelForImageClassification.from_config(config))
    model.save_pretrained("model")
    if names == "current":
        safetensors.torch.save_file(model.base_model.state_dict(), WEIGHTS_PATH)
    assert_same_features(ModelBuilder(architecture, "model"), model.base_model)
    with pytest.raises(EdgesegError, match="encoder='model'"):
        load_network("model")
    with pytest.raises(EdgesegError, match="needs a"):
        ModelBuilder("sasformer_b0" if architecture.startswith("setr") else "setr_pup_s", "model")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "encoder", "mean"),
    [
        ("sasformer_b0", "microsoft/resnet-50", 123.675),
        ("setr_pup_s", "facebook/dinov2-small", 123.675),
        ("setr_mla_b", "google/vit-base-patch16-224", 127.5),
    ],
)
def test_published_encoder_loads_and_checkpoint_opens_offline(
    architecture, encoder, mean, monkeypatch
):
    try:
        reference = transformers.AutoModel.from_pretrained(encoder).eval()
    except OSError:
        pytest.skip(f"needs {encoder} from Hugging Face")
    network = assert_same_features(ModelBuilder(architecture, encoder), reference)
    save_checkpoint(network, "model.safetensors")
    monkeypatch.setattr(socket, "socket", None)
    monkeypatch.setattr("edgeseg.models.importing.hub.ModelRepository.__init__", None)
    assert load_checkpoint("model.safetensors").metadata.mean[0] == mean
