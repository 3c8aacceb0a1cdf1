"""`mechbias export`."""

from functools import partial

from mechbias.cli.job import load_model
from mechbias.cli.settings import Export, ModelSettings
from mechbias.edits.edit import Edit
from mechbias.edits.export import export
from mechbias.reporting.card import model_card
from mechbias.runs.files import check_empty
from mechbias.runs.folder import Run


def run(settings: Export) -> None:
    run, edit = Run.open_finished(settings.run), Edit.load(settings.run)
    check_empty(settings.to)
    name, dtype = settings.model or run.source, run.record["model"]["dtype"]
    placement = settings.model_dump(include={"device", "max_memory", "spread"})
    model = load_model(ModelSettings(model=name, dtype=dtype, **placement))
    form, error = export(model, edit, settings.to, adapter=settings.adapter, card=partial(model_card, run, edit))
    written = "merged weights" if form == "merged" else "a PEFT adapter, which needs peft and the base model,"
    print(f"Wrote {written} to {settings.to}. Reloaded, its logits are within {error:.1e} of the edited model's.")
