"""Every command at two sizes. Each runs in an empty cache, with its flags as a user would type them."""

from pathlib import Path

GPT2 = "--model gpt2 --wandb off --out {out}"
COMMANDS = {
    "`fba`, 2 genders and 36 nationalities": (
        f"fba {GPT2} --benchmark bundled --attribute {{size}}",
        "gender",
        "nationality",
    ),
    "`bba`, the same": (f"bba {GPT2} --benchmark bundled --attribute {{size}}", "gender", "nationality"),
    "`debias`, fitting steps": (
        f"debias {GPT2} --benchmark bundled --kind fitted --random-draws 0 --fit-steps {{size}}",
        5,
        50,
    ),
    "`evaluate`, BBQ items": (f"evaluate {GPT2} --benchmark bbq --data-dir {{data}} --limit {{size}}", 60, 600),
    "`layers`, cases": (f"layers {GPT2} --limit 4 --cases {{size}}", 1, 10),
    "`reproduce --part grids`, StereoSet items": (
        f"reproduce {GPT2} --part grids --attribute gender --benchmark stereoset --data-dir {{data}} --limit {{size}}",
        24,
        240,
    ),
    "`audit`, occupations": (f"audit {GPT2} --limit {{size}}", 10, 100),
    "`augment`, steps": (
        "augment --model bert-base --text {data}/capability/wiki.test.raw --to {out} --fit-steps {size}",
        2,
        20,
    ),
    "`shortlist`, steps": ("shortlist --model bert-base --wandb off --out {out} --fit-steps {size}", 2, 20),
    "`generate`, tokens": ("generate --model gpt2 --edit {folder}/debias-5 --tokens {size} Once", 20, 200),
    "`export`, a neuron edit and a fitted edit": ("export {folder}/{size} --to {out}", "fba-gender", "debias-5"),
    "`report`, runs": ("report {runs} --out {out}.html", 1, 10),
}


def arguments(command, size, data, folder):
    """The command's words. Later commands read the run folders of earlier ones."""
    slots = {"size": size, "data": data, "folder": folder, "out": Path(folder, f"{command.split()[0]}-{size}")}
    runs = [str(path.parent) for path in sorted(Path(folder).glob("*/metrics.csv"))]
    return [part for word in command.split() for part in (runs[:size] if word == "{runs}" else [word.format(**slots)])]
