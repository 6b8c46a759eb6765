import os

import pytest

from tests.trainers.scripts import save_model

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is made


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("llama"))
    return folder
