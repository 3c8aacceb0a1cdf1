"""What the benchmarks share: timing, peak memory, tables, and models with random weights."""

import ctypes
import gc
import platform
import re
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import psutil
import torch
import transformers

IN_MODEL = re.compile(
    r"mechbias/model/(head|loading)|torch/(autograd|nn|optim|linalg)|transformers/(models|generation)|edits/curvature"
)
"""The files in which a model is loaded, run or trained."""
LLAMA_8B = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
EMBEDDING_SCALE = 16.0


def timed(work):
    """The seconds that `work` takes, and its result."""
    start = time.perf_counter()
    result = work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def show(title, rows):
    hardware = (
        torch.cuda.get_device_name()
        if torch.cuda.is_available()
        else f"{torch.cpu.get_capabilities().get('cpu_name', platform.machine())}, {torch.get_num_threads()} threads"
    )
    print(f"\n{title} ({hardware})\n{pd.DataFrame(rows).to_markdown(index=False, floatfmt='.4g')}", flush=True)


def random_llama(folder, tokenizer, shape, dtype=torch.bfloat16):
    """Save random weights of a Llama's shape, with the given tokenizer, unless they are there."""
    if not Path(folder, "tokenizer_config.json").exists():
        words = transformers.AutoTokenizer.from_pretrained(tokenizer)
        config = transformers.LlamaConfig(**{"vocab_size": len(words)} | shape, max_position_embeddings=131072)
        torch.manual_seed(0)
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            module = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        # With the usual small embeddings, a deep random network amplifies rounding far more than a trained one does.
        torch.nn.init.normal_(module.get_input_embeddings().weight, std=EMBEDDING_SCALE)
        module.save_pretrained(folder)
        words.save_pretrained(folder)
        del module
        free_memory()
    return str(folder)


def quantised(folder, bits):
    """Save a copy of the model in 4 or 8 bits beside it, unless that is there."""
    if not Path(copy := f"{folder}-{bits}bit", "tokenizer_config.json").exists():
        config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_compute_dtype=torch.bfloat16)
        module = transformers.AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=config, device_map="auto"
        )
        module.save_pretrained(copy)
        transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(copy)
    return copy


def random_encoder(folder, source, shape):
    """Save random weights for the config of `source`, changed by `shape`, with its tokenizer, unless they are there."""
    if not Path(folder, "tokenizer_config.json").exists():
        config = transformers.AutoConfig.from_pretrained(source, **shape)
        transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return str(folder)


def free_memory():
    """Give back what earlier work held, lift its cap, and count the peak afresh."""
    gc.unfreeze()  # a command freezes whatever exists when it starts, garbage included
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(1.0)
        torch.cuda.reset_peak_memory_stats()


def peak_memory():
    if not torch.cuda.is_available():
        return "no GPU memory"
    reserved, allocated = torch.cuda.max_memory_reserved() / 1e9, torch.cuda.max_memory_allocated() / 1e9
    return f"peak {reserved:.1f} GB reserved ({allocated:.1f} allocated)"


class Measured(NamedTuple):
    seconds: float
    gigabytes: float
    """The most memory that the work added."""
    outside: float
    """The percentage of the time that was spent outside the model, by sampling the stack."""


def measured(work):
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # or memory that earlier work freed would hide the growth
    if on_gpu := torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    process, done, worker = psutil.Process(), threading.Event(), threading.get_ident()
    used = torch.cuda.max_memory_allocated if on_gpu else lambda: process.memory_info().rss
    sizes, outside = [used()], []

    def watch():
        while not done.wait(0.02):
            sizes.append(used())
            frames = traceback.walk_stack(sys._current_frames()[worker])
            outside.append(not any(IN_MODEL.search(frame.f_code.co_filename) for frame, _ in frames))

    threading.Thread(target=watch, daemon=True).start()
    seconds, _ = timed(work)
    done.set()
    return Measured(seconds, (max(sizes) - sizes[0]) / 1e9, 100 * sum(outside) / max(1, len(outside)))
