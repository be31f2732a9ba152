import ast
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCE_DIRECTORIES = {
    "hotloop": "hotloop",
    "ops": "hotloop/ops",
    "fake_impls": "hotloop/fake_impls",
}


def list_source_files():
    """Each source file's installed path. `rglob` does not follow the two symlinks."""
    return {
        Path(installed, path.relative_to(ROOT / directory))
        for directory, installed in SOURCE_DIRECTORIES.items()
        for path in (ROOT / directory).rglob("*.py")
    }


def test_every_package_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert sorted(listed) == sorted({".".join(path.parent.parts) for path in list_source_files()})


def test_wheel_built_from_the_sdist_holds_every_source_file(tmp_path):
    for directory in SOURCE_DIRECTORIES:
        shutil.copytree(ROOT / directory, tmp_path / directory, symlinks=True)
    for file in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / file, tmp_path)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=tmp_path, check=True)
    (wheel,) = tmp_path.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        files = {Path(name) for name in archive.namelist() if ".dist-info/" not in name}
    assert files == {*list_source_files(), Path("hotloop/py.typed")}


def is_annotated(function):
    parameters = [node for node in ast.walk(function.args) if isinstance(node, ast.arg)]
    return function.returns and all(p.annotation or p.arg in ("self", "cls") for p in parameters)


def test_only_triton_kernels_lack_annotations():
    unannotated = [
        f"{path}:{node.lineno}"
        for path in (ROOT / "ops").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.FunctionDef)
        and not is_annotated(node)
        and not any(ast.unparse(d).startswith("triton.") for d in node.decorator_list)
    ]
    assert not unannotated
