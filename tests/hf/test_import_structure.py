"""transformers has the same names when they come from our cache."""

import subprocess
import sys

NAMES = """
import builtins, sys, zlib
opened, own_open = [], open
builtins.open = lambda path, *args, **options: opened.append(str(path)) or own_open(path, *args, **options)
{}
import transformers.models
names = sorted(transformers._class_to_module.items()), sorted(transformers.models._class_to_module.items())
print(zlib.crc32(repr([[name for name, _ in each] for each in names]).encode()))
print(sum("modeling_" in each for each in opened) > 100)
"""
OURS = "from meshwright.hf.import_structure import import_transformers; import_transformers()"


def test_the_models_are_read_once_and_again_if_the_entry_is_damaged(cache_folder):
    def run(start):
        return subprocess.check_output([sys.executable, "-c", NAMES.format(start)], text=True).split()

    digest, has_read = run("")
    assert [has_read, run(OURS), run(OURS)] == ["True", [digest, "True"], [digest, "False"]]
    (entry,) = (path for path in (cache_folder / "imports").iterdir() if not path.suffix)
    entry.write_bytes(entry.read_bytes()[:-100])
    assert run(OURS) == [digest, "True"]
