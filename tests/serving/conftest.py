import pytest

from tests.serving import servers
from tests.serving.models import save_with_tokenizer


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder, the unsplit model and its tokenizer."""
    folder = tmp_path_factory.mktemp("tiny")
    return folder, *save_with_tokenizer(folder, max_position_embeddings=16_384)


@pytest.fixture(scope="package")
def served(tiny):
    limits = ["--max-num-seqs", 8, "--max-queue", 24, "--max-num-batched-tokens", 64]
    with servers.command(tiny[0], "-n", 2, *limits) as server:
        yield server
        assert (
            server.ask("/health")[0] == 200 and "Traceback" not in server.log and "raised" not in server.log
        )
