import json

import pytest

from tests.accelerator import standin, standin_properties
from tests.helpers import meshwright


@pytest.mark.grid(keep="cuda")
@pytest.mark.parametrize("guise", ["cuda", "npu"])
def test_the_stand_in_has_a_real_devices_rules(guise, tmp_path):
    job = meshwright("launch", "-n", 2, standin_properties.__file__, tmp_path, env=standin.environment(guise))
    assert job.returncode == 0, job.stderr
    for rank in range(2):
        outcomes = json.loads((tmp_path / f"{rank}.json").read_text())
        assert list(outcomes) == standin_properties.CHECKS
        failures = [text for text in outcomes.values() if text not in ("passed", "skipped")]
        assert not failures, "\n".join(failures)
    if skipped := [name for name, text in outcomes.items() if text == "skipped"]:
        pytest.skip(f"the rest has passed, but {', '.join(skipped)} needs Triton")
