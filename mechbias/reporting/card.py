"""The model card of an exported edit."""

from pathlib import Path

from mechbias.edits.edit import Edit
from mechbias.reporting.tables import definitions, readable_tables
from mechbias.runs.folder import Run


def model_card(run: Run, edit: Edit, form: str) -> str:
    local = Path(edit.model["id"]).is_absolute()
    base = Path(edit.model["id"]).name if local else edit.model["id"]
    library = "peft" if form == "adapter" else "transformers"
    needs = "It is a PEFT adapter, so it needs `peft` and the base model; do not merge it" if form == "adapter" else ""
    parts = [
        "---\n" + ("" if local else f"base_model: {base}\n") + f"library_name: {library}\ntags: [mechbias]\n---",
        f"# {base}, edited by `mechbias {run.record['command']}`",
        f"The edit is {edit.describe()}. Load this folder with `from_pretrained`. {needs or 'The weights are merged'}.",
        "## Measured gains and costs",
        "\n".join(f"- {line}" for line in run.record["verdict"]),
        "Brackets hold 95% intervals. Shares are in percent. `random` is the same edit moved onto random neurons.",
        *(
            f"### {title}\n\n{t.to_markdown(index=False, disable_numparse=True)}"
            for title, t in readable_tables(run).items()
        ),
        "### What the metrics mean",
        definitions(run).to_markdown(index=False),
        "## Limits",
        "The figures hold for these English benchmarks and groups. They do not show that the model is fair in any "
        "application. The base model's licence applies.",
    ]
    return "\n\n".join(parts) + "\n"
