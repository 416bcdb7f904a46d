"""Write the vectors and scores of sentence-transformers in float32. Needs torch; shardctl itself does not.

Usage: python make_embeddings.py OUTPUT_FOLDER

Each model gets NAME.jsonl, and each tiny one a folder NAME too. A line has a `text` with its `ids` and `vector` or, for
a reranker, also a `query` and the `query_length`, and a vector of one score. The last text is too long, and was cut.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from make_references import byte_tokenizer
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, PreTrainedTokenizerFast

EMBEDDERS = ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "Where does the cat sleep?"
TEXTS = [
    "The cat sleeps on the warm windowsill.",
    "Hi",
    "A broker hands each step to the worker that holds the next layers.",
    "Ünïcödé, 你好 and 🦙 <pad> in ONE line",
    " ".join(f"Box {i} holds {i * 7 % 31} apples." for i in range(120)),
]
SHAPE = dict(hidden_size=48, intermediate_size=80, num_hidden_layers=3, num_attention_heads=2, vocab_size=264)
XLM_ROBERTA = SHAPE | dict(max_position_embeddings=162, type_vocab_size=1, pad_token_id=1, layer_norm_eps=1e-5)
QWEN3 = SHAPE | dict(hidden_size=64, intermediate_size=96, num_key_value_heads=1, head_dim=32)


def write(path, cases):
    path.write_text("".join(json.dumps(case, ensure_ascii=False) + "\n" for case in cases), encoding="utf-8")


def rounded(values):
    return [round(float(value), 6) for value in values]


def write_vectors(output, name):
    model = SentenceTransformer(str(name), model_kwargs=dict(dtype=torch.float32))
    cases = [
        dict(text=text, ids=model.preprocess([text])["input_ids"][0].tolist(), vector=rounded(model.encode(text)))
        for text in TEXTS
    ]
    write(output / f"{Path(name).name}.jsonl", cases)


def write_scores(output, name):
    model = CrossEncoder(str(name), model_kwargs=dict(dtype=torch.float32))
    query = dict(query=QUERY, query_length=len(model.tokenizer(QUERY).input_ids))
    cases = []
    for text in TEXTS:
        ids = model.preprocess([(QUERY, text)])["input_ids"][0].tolist()
        cases.append(query | dict(text=text, ids=ids, vector=rounded(model.predict([(QUERY, text)]))))
    write(output / f"{Path(name).name}.jsonl", cases)


def roberta_tokenizer():
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> </s> $B </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    special = dict(bos_token="<s>", pad_token="<pad>", eos_token="</s>", unk_token="<unk>")
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_max_length=160, **special)


def qwen3_tokenizer():
    """Like Qwen3-Embedding's, it ends each text with the token whose row is pooled."""
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = "<eos>"
    tokenizer.chat_template = None  # or sentence-transformers would wrap each text in it
    ending = processors.TemplateProcessing(single="$A <eos>", special_tokens=[("<eos>", 256)])
    tokenizer.backend_tokenizer.post_processor = ending
    return tokenizer


@torch.no_grad()
def save_random(folder, kind, config, tokenizer):
    """A checkpoint in which every norm and bias matters."""
    model = kind.from_config(config)
    for name, parameter in model.named_parameters():
        is_gain = "norm" in name.lower() and name.endswith("weight")
        parameter.normal_(mean=float(is_gain), std=0.15)
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def save_embedder(folder, config, tokenizer, mode):
    with tempfile.TemporaryDirectory() as plain:
        save_random(plain, AutoModel, config, tokenizer)
        modules = [Transformer(plain, max_seq_length=150), Pooling(config.hidden_size, mode), Normalize()]
        SentenceTransformer(modules=modules).save(str(folder), create_model_card=False)


if __name__ == "__main__":
    output = Path(sys.argv[1])
    torch.manual_seed(0)
    tiny = {name: output / name for name in ("xlm-roberta", "xlm-roberta-reranker", "qwen3-embedding")}
    save_embedder(tiny["xlm-roberta"], AutoConfig.for_model("xlm-roberta", **XLM_ROBERTA), roberta_tokenizer(), "cls")
    qwen3 = AutoConfig.for_model("qwen3", max_position_embeddings=150, eos_token_id=256, **QWEN3)
    save_embedder(tiny["qwen3-embedding"], qwen3, qwen3_tokenizer(), "lasttoken")
    scorer = AutoConfig.for_model("xlm-roberta", num_labels=1, **XLM_ROBERTA)
    save_random(tiny["xlm-roberta-reranker"], AutoModelForSequenceClassification, scorer, roberta_tokenizer())
    for name in (tiny["xlm-roberta"], tiny["qwen3-embedding"], *EMBEDDERS):
        write_vectors(output, name)
    for name in (tiny["xlm-roberta-reranker"], RERANKER):
        write_scores(output, name)
