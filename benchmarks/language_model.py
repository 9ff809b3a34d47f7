"""Measures SmolLM2-135M from onnxruntime-genai's int4 builder beside llama.cpp's Q4_0, in tokens a second.

    pip install -e '.[wide]' llama-cpp-python gguf onnxruntime-genai onnx-ir
    python -m benchmarks.language_model FOLDER [--threads 1 2] [--target native]

Both files are made once in FOLDER from the published weights. A turn reads a prompt of 128 tokens in one call, and then
decodes 64 tokens. The sides take turns, both give the last position's logits alone, and times are medians.
"""

import ctypes
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import gguf
import llama_cpp
import ml_dtypes
import numpy as np
import safetensors
from huggingface_hub import hf_hub_download

import onnx_strata
from benchmarks.measuring import command_line, keywords, print_table
from benchmarks.peers.machine import measure_limits

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, DECODED, CONTEXT = 128, 64, 512
FLAGS = f"""--dim batch_size=1 --dim kv_cache_dim=64 --dim sequence_length=1..{PROMPT}
    --dim past_sequence_length=0..{CONTEXT} --dim total_sequence_length=1..{CONTEXT}
    --state present.*=past_key_values.* --keep-last logits:1"""


def onnx_file(folder):
    if not (file := folder / "int4" / "model.onnx").exists():
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", MODEL, "-p", "int4", "-e", "cpu"]
        places = ["-o", file.parent, "-c", folder / "cache", "--extra_options", "hf_token=false"]
        subprocess.run([*builder, *places], check=True)
    return file


def write_gguf(file):
    """In float32, and without a tokeniser."""
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    writer, heads = (
        gguf.GGUFWriter(file, "llama"),
        {"q": config["num_attention_heads"], "k": config["num_key_value_heads"]},
    )
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads["q"])
    writer.add_head_count_kv(heads["k"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, stored in safetensors.deserialize(Path(hf_hub_download(MODEL, "model.safetensors")).read_bytes()):
        weight = np.frombuffer(stored["data"], ml_dtypes.bfloat16).reshape(stored["shape"]).astype(np.float32)
        for role, count in heads.items():
            if f".{role}_proj" in name:  # llama.cpp rotates neighbours, where the published model rotates halves
                weight = weight.reshape(count, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_file(folder):
    if not (file := folder / "Q4_0.gguf").exists():
        write_gguf(wide := folder / "float32.gguf")
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
        if llama_cpp.llama_model_quantize(bytes(wide), bytes(file), ctypes.byref(options)):
            sys.exit(f"llama.cpp could not quantise {wide}")
        wide.unlink()
    return file


class Ours:
    def __init__(self, file, target, threads):
        start = time.perf_counter()
        program = onnx_strata.compile(file, target=target, threads=threads, **keywords(FLAGS))
        self.session, self.weight_bytes = program.load(), program.summary.weight_bytes
        self.compile_seconds = time.perf_counter() - start

    def logits(self, tokens, seen):
        if not seen:
            self.session.reset()
        feeds = {"input_ids": np.int64([tokens]), "attention_mask": np.ones((1, seen + len(tokens)), np.int64)}
        return self.session.run(None, feeds)[0].reshape(-1)


class LlamaCpp:
    def __init__(self, file, threads):
        self.model = llama_cpp.llama_model_load_from_file(bytes(file), llama_cpp.llama_model_default_params())
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = CONTEXT, threads, threads
        self.context = llama_cpp.llama_init_from_model(self.model, options)
        self.words = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))

    def logits(self, tokens, seen):
        if not seen:
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)
        ids = (llama_cpp.llama_token * len(tokens))(*tokens)
        if llama_cpp.llama_decode(self.context, llama_cpp.llama_batch_get_one(ids, len(tokens))):
            sys.exit("llama.cpp could not decode")
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self.context, -1), [self.words])


def turn(side):
    """Tokens a second for the prompt and for decoding, and the logits after the prompt."""
    tokens = np.random.default_rng(0).integers(1000, 5000, PROMPT + DECODED).tolist()
    time.sleep(0.2)  # for the other side's threads to stop spinning
    start = time.perf_counter()
    logits = side.logits(tokens[:PROMPT], 0).copy()
    middle = time.perf_counter()
    for seen in range(PROMPT, PROMPT + DECODED):
        side.logits([tokens[seen]], seen)
    return PROMPT / (middle - start), DECODED / (time.perf_counter() - middle), logits


def rows(args):
    bandwidth = measure_limits().bytes * 1e9
    for threads in args.threads:
        ours, theirs = Ours(onnx_file(args.folder), args.target, threads), LlamaCpp(gguf_file(args.folder), threads)
        turns = [(turn(ours), turn(theirs)) for _ in range(args.turns)]
        row = {"threads": str(threads)}
        for n, phase in enumerate(("prompt", "decoding")):
            speed, peer = (statistics.median(each[n] for each in side) for side in zip(*turns))
            row |= {phase: f"{speed:.0f} / {peer:.0f}", f"{phase}, speed": f"{speed / peer:.2f}"}
        yield row | {
            "decoding, of one core's bandwidth": f"{speed * ours.weight_bytes / bandwidth:.0%}",
            "logits, correlation": f"{np.corrcoef([side[2] for side in turns[0]])[0, 1]:.3f}",
            "compile, s": f"{ours.compile_seconds:.0f}",
        }


def main():
    parser = command_line(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--target", default="native")
    parser.add_argument("--turns", type=int, default=9)
    print_table(rows(parser.parse_args()))


if __name__ == "__main__":
    main()
