"""Replace the starter's checkpoint and model file with a trained checkpoint.

python scripts/ship_starter.py CHECKPOINT CAMVID
"""

import sys

import torch

from edgeseg import evaluate, export_model, starter
from edgeseg.data.dataset import open_dataset
from edgeseg.distributed import DistributedContext
from edgeseg.evaluation.scoring import score_predictor
from edgeseg.models.checkpoint import load_checkpoint, save_checkpoint
from edgeseg.models.predictor import Predictor
from edgeseg.progress import ignore_progress
from edgeseg.training.qat import record_int8_config
from edgeseg.training.validation import record_scores

checkpoint, camvid = sys.argv[1:]
dataset = open_dataset(camvid)

# Round to FP16 first, so that the scores and ranges are those of the weights that ship.
save_checkpoint(load_checkpoint(checkpoint), starter.CHECKPOINT, torch.float16)
network = load_checkpoint(starter.CHECKPOINT)
record_scores(
    network,
    score_predictor(
        Predictor(network), dataset.get_split("val"), dataset.classes, DistributedContext()
    ),
)
record_int8_config(network, dataset, ignore_progress)
save_checkpoint(network, starter.CHECKPOINT, torch.float16)
print(network.metadata.scores)

export_model(starter.ARCHITECTURE, starter.MODEL_FILE, precision="int8")
print(evaluate(starter.MODEL_FILE, camvid))
