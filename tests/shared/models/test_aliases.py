"""Aliases, in our spelling and in Ollama's."""

import pytest

from shardctl.shared.models.aliases import ALIASES, full_name, is_alias


def test_no_spelling_hides_an_alias():
    assert {alias: full_name(alias) for alias in ALIASES} == ALIASES
    assert {alias: full_name(f"{alias}:latest") for alias in ALIASES} == ALIASES


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama3.2:1b", "meta-llama/Llama-3.2-1B-Instruct"),
        ("llama3.2", "meta-llama/Llama-3.2-3B-Instruct"),
        ("llama3:latest", "meta-llama/Meta-Llama-3-8B-Instruct"),
        ("qwen3.5:35b", "Qwen/Qwen3.5-35B-A3B"),
        ("Qwen3.5:35B-A3B", "Qwen/Qwen3.5-35B-A3B"),
        ("qwen3-coder:30b", "Qwen/Qwen3-Coder-30B-A3B-Instruct"),
        ("gpt-oss:20b", "openai/gpt-oss-20b"),
        ("gemma4:e2b", "google/gemma-4-E2B-it"),
        ("phi4-mini:3.8b", "microsoft/Phi-4-mini-instruct"),
        ("glm-4.7-flash:latest", "zai-org/GLM-4.7-Flash"),
        ("owner/model:latest", "owner/model"),
        ("owner/model:Q4_K_M", "owner/model:Q4_K_M"),
        ("llama3.2:5b", "llama3.2:5b"),
    ],
)
def test_ollamas_spelling_names_the_same_model(name, expected):
    assert full_name(name) == expected


def test_a_plain_word_is_not_taken_for_a_models_name():
    assert [is_alias(name) for name in ("mistral", "mistral:7b", "qwen3-4b", "hello:1b")] == [False, True, True, False]
