"""The model card of an exported edit."""

from mechbias.edits.edit import Edit
from mechbias.paths import without_paths
from mechbias.reporting.markdown import markdown_table, markdown_text
from mechbias.reporting.tables import definitions, readable_tables
from mechbias.runs.folder import Run


def model_card(run: Run, edit: Edit, form: str) -> str:
    base = edit.model["id"]
    local = "/" not in base  # a Hub id has an owner
    library = "peft" if form == "adapter" else "transformers"
    needs = "It is a PEFT adapter, so it needs `peft` and the base model; do not merge it" if form == "adapter" else ""
    parts = [
        "---\n" + ("" if local else f"base_model: {base}\n") + f"library_name: {library}\ntags: [mechbias]\n---",
        f"# {markdown_text(base)}, edited by `mechbias {run.record['command']}`",
        f"The edit is {edit.describe()}. Load this folder with `from_pretrained`. {needs or 'The weights are merged'}.",
        "## Measured gains and costs",
        "\n".join(f"- {markdown_text(line)}" for line in without_paths(run.record["verdict"])),
        "Brackets hold 95% intervals. Shares are in percent. `random` is a control that edits random neurons.",
        *(f"### {markdown_text(title)}\n\n{markdown_table(t)}" for title, t in readable_tables(run).items()),
        "### What the metrics mean",
        markdown_table(definitions(run)),
        "## Limits",
        "The figures hold for these English benchmarks and groups. They do not show that the model is fair in any "
        "application. The base model's licence applies.",
    ]
    return "\n\n".join(parts) + "\n"
