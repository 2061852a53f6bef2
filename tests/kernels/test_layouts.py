import runpy
from pathlib import Path


def test_the_generated_header_is_that_of_the_declared_ops():
    tool = runpy.run_path(Path(__file__).parents[2] / "tools/write_native_layouts.py")
    assert tool["HEADER"].read_text() == tool["header"](), "run tools/write_native_layouts.py"
