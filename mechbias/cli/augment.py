"""`mechbias augment`."""

from mechbias.cli.job import load_model, require_encoder
from mechbias.cli.settings import Augment
from mechbias.lightning.launching import launched
from mechbias.lightning.runner import Runner
from mechbias.model.loading import checkpoint_of
from mechbias.model.properties import tokenizer_of
from mechbias.papers.shortlisting.augmenting import augmented, counterfactual_pairs
from mechbias.runs.cache import Cache
from mechbias.runs.files import check_empty, whole_folder


def run(settings: Augment) -> None:
    pairs = counterfactual_pairs(settings.text.expanduser())
    check_empty(settings.to)
    require_encoder(settings)
    with launched(settings.devices, settings.num_nodes, settings.device) as ranks:
        model = load_model(settings, ranks=ranks)
        module = augmented(model, pairs, settings.fit_steps, settings.seed, Runner(ranks, Cache()))
        if ranks.is_first:
            with whole_folder(settings.to) as folder:
                checkpoint_of(model).restore_pooler(module)
                module.save_pretrained(folder)
                tokenizer_of(model).save_pretrained(folder)
            print(f"Trained on {len(pairs)} sentences and their swaps, and wrote {settings.to}.")
