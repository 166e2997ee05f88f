"""Writes a model of Llama 3's architecture with random weights, for the inference engines.

The engines' own dummy weights are so small that attention vanishes in rounding, so a damaged KV
cache would give the same answers. With these it does not.
"""

import json
import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

VOCABULARY, HEAD, CONTEXT, ROPE_BASE, EPSILON = 128256, 128, 8192, 500000.0, 1e-5
# Odd, so that no two rows of a matrix are equal.
POOL = (1 << 26) + 1


class Shape(NamedTuple):
    width: int
    inner: int
    layers: int


SHAPES = {"8b": Shape(4096, 14336, 32), "tiny": Shape(1024, 2048, 2)}


class Tensor(NamedTuple):
    hf_name: str
    gguf_name: str
    shape: tuple[int, ...]


def tensors(shape: Shape) -> Iterator[Tensor]:
    width, inner, layers = shape
    yield Tensor("model.embed_tokens", "token_embd", (VOCABULARY, width))
    yield Tensor("model.norm", "output_norm", (width,))
    yield Tensor("lm_head", "output", (VOCABULARY, width))
    for layer in range(layers):
        for hf_name, gguf_name, dimensions in (
            ("input_layernorm", "attn_norm", (width,)),
            ("self_attn.q_proj", "attn_q", (width, width)),
            ("self_attn.k_proj", "attn_k", (width // 4, width)),
            ("self_attn.v_proj", "attn_v", (width // 4, width)),
            ("self_attn.o_proj", "attn_output", (width, width)),
            ("post_attention_layernorm", "ffn_norm", (width,)),
            ("mlp.gate_proj", "ffn_gate", (inner, width)),
            ("mlp.up_proj", "ffn_up", (inner, width)),
            ("mlp.down_proj", "ffn_down", (width, inner)),
        ):
            yield Tensor(f"model.layers.{layer}.{hf_name}", f"blk.{layer}.{gguf_name}", dimensions)


def draw() -> Any:
    """Each matrix repeats these values from an offset of its own, which is quicker than drawing."""
    import numpy

    return numpy.random.default_rng(0).standard_normal(POOL, dtype=numpy.float32) * 0.02


def pieces(pool: Any, number: int, count: int) -> Iterator[Any]:
    start = number * 1_000_003 % POOL
    while count:
        yield (piece := pool[start : start + count])
        start, count = 0, count - len(piece)


def write_hf(folder: Path, shape: Shape) -> None:
    """A Hugging Face folder, in bf16."""
    import numpy
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    words = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words += (f"Ġw{number}" for number in range(len(words), VOCABULARY))
    tokenizer = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "torch_dtype": "bfloat16",
        "hidden_act": "silu",
        "hidden_size": shape.width,
        "intermediate_size": shape.inner,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.width // HEAD,
        "num_key_value_heads": shape.width // HEAD // 4,
        "max_position_embeddings": CONTEXT,
        "rope_theta": ROPE_BASE,
        "rms_norm_eps": EPSILON,
        "vocab_size": VOCABULARY,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    (folder / "config.json").write_text(json.dumps(config))

    def as_bf16(values: Any) -> Any:
        return (values.view(numpy.uint32) >> 16).astype(numpy.uint16)

    # The format's own writer wants every tensor in memory at once.
    header, end = {}, 0
    for tensor in tensors(shape):
        offsets = [end, end := end + 2 * math.prod(tensor.shape)]
        entry = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": offsets}
        header[f"{tensor.hf_name}.weight"] = entry
    text, pool = json.dumps(header).encode(), as_bf16(draw())
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for number, tensor in enumerate(tensors(shape)):
            if len(tensor.shape) == 1:
                file.write(as_bf16(numpy.ones(tensor.shape, numpy.float32)))
            else:
                file.writelines(pieces(pool, number, math.prod(tensor.shape)))


def write_gguf(path: Path, shape: Shape) -> None:
    """A file for llama.cpp, in f16."""
    import gguf
    import numpy

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.inner)
    writer.add_block_count(shape.layers)
    writer.add_head_count(shape.width // HEAD)
    writer.add_head_count_kv(shape.width // HEAD // 4)
    writer.add_rope_freq_base(ROPE_BASE)
    writer.add_layer_norm_rms_eps(EPSILON)
    words = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    kinds = [gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, *[gguf.TokenType.BYTE] * 256]
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*words, *(f"▁w{n}" for n in range(len(words), VOCABULARY))])
    writer.add_token_types([*kinds, *[gguf.TokenType.NORMAL] * (VOCABULARY - len(kinds))])
    for tensor in tensors(shape):
        kind = numpy.dtype(numpy.float32 if len(tensor.shape) == 1 else numpy.float16)
        size = kind.itemsize * math.prod(tensor.shape)
        writer.add_tensor_info(f"{tensor.gguf_name}.weight", tensor.shape, kind, size)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    pool = draw().astype(numpy.float16)
    for number, tensor in enumerate(tensors(shape)):
        if len(tensor.shape) == 1:
            writer.write_tensor_data(numpy.ones(tensor.shape, numpy.float32))
        else:
            values = [*pieces(pool, number, math.prod(tensor.shape))]
            writer.write_tensor_data(numpy.concatenate(values))
    writer.close()
