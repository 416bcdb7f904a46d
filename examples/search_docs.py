"""Answer a question from shardctl's own docs with LangChain. One cluster embeds, reranks and writes.

pip install langchain-openai langchain-text-splitters
shardctl up
shardctl load sentence-transformers/all-MiniLM-L6-v2
shardctl load cross-encoder/ms-marco-MiniLM-L6-v2
python examples/search_docs.py "Which ports must I open?" [FILE...]
"""

import os
import sys
from pathlib import Path

import httpx2
import openai
from langchain_core.documents import Document
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from langchain_text_splitters import MarkdownTextSplitter

DOCS = Path(__file__).parents[1] / "docs"
URL = os.environ.get("SHARDCTL_URL", "http://127.0.0.1:7702") + "/v1"
KEY = os.environ.get("SHARDCTL_KEY", "unused")
CANDIDATES = 12
PASSAGES = 3


def index(files: list[Path]) -> InMemoryVectorStore:
    passages = MarkdownTextSplitter(chunk_size=500, chunk_overlap=0).create_documents(
        [file.read_text("utf-8") for file in files], [{"file": file.name} for file in files]
    )
    embeddings = OpenAIEmbeddings(
        base_url=URL,
        api_key=KEY,
        model="sentence-transformers/all-MiniLM-L6-v2",
        check_embedding_ctx_length=False,  # or LangChain sends the token ids of OpenAI's own tokenizer
        model_kwargs={"extra_body": {"truncate": True}},
    )
    return InMemoryVectorStore.from_documents(passages, embeddings)


def rerank(question: str, passages: list[Document]) -> list[Document]:
    request = {"query": question, "documents": [passage.page_content for passage in passages], "top_n": PASSAGES}
    response = httpx2.post(f"{URL}/rerank", json=request, headers={"Authorization": f"Bearer {KEY}"}, timeout=None)
    if response.is_error:
        sys.exit(f"Error: {response.json()['message']}")
    return [passages[result["index"]] for result in response.json()["results"]]


def answer(question: str, passages: list[Document]) -> str:
    chat = ChatOpenAI(base_url=URL, api_key=KEY, model="default", temperature=0, max_completion_tokens=80)
    notes = "\n\n".join(passage.page_content for passage in passages)
    return chat.invoke(f"{notes}\n\nAnswer briefly, from the text above: {question}").text


def main() -> None:
    question = sys.argv[1] if sys.argv[1:] else "Which ports must I open?"
    files = [Path(name) for name in sys.argv[2:]] or sorted(DOCS.glob("*.md"))
    try:
        passages = rerank(question, index(files).similarity_search(question, k=CANDIDATES))
        print(answer(question, passages), end="\n\n")
    except (openai.APIError, OSError) as error:
        sys.exit(f"Error: {error}")
    for passage in passages:
        print(f"{passage.metadata['file']}: {' '.join(passage.page_content.split()):.100}")


if __name__ == "__main__":
    main()
