"""`mechbias augment`."""

import torch

from mechbias.cli.job import load_model, require_encoder
from mechbias.cli.settings import Augment
from mechbias.lightning import ranks as cluster
from mechbias.model.loading import auto_class
from mechbias.model.properties import config_of, device_of, exact_digest, tokenizer_of
from mechbias.papers.shortlisting.augmenting import augmented, counterfactual_pairs
from mechbias.runs.cache import storing
from mechbias.runs.files import check_empty, whole_folder


def run(settings: Augment) -> None:
    pairs = counterfactual_pairs(settings.text.expanduser())
    check_empty(settings.to)
    require_encoder(settings)
    steps, seed = settings.fit_steps, settings.seed
    with cluster.launched(settings.devices, settings.num_nodes), storing():
        model = load_model(settings)
        auto, tokenizer = auto_class(config_of(model)), tokenizer_of(model)
        module = auto.from_pretrained(model.cfg.model_name, dtype=torch.float32, device_map=device_of(model))
        module = augmented(module, tokenizer, pairs, steps, seed, lambda: [exact_digest(model), pairs, steps, seed])
        if cluster.rank() == 0:
            with whole_folder(settings.to) as folder:
                module.save_pretrained(folder)
                tokenizer.save_pretrained(folder)
            print(f"Trained on {len(pairs)} sentences and their swaps, and wrote {settings.to}.")
