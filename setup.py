"""Drives CMake and ninja. The build is described in CMakeLists.txt, the rest in pyproject.toml."""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    """Builds `lagkernels._native` with CMake. $CMAKE_ARGS adds configure options."""

    def build_extension(self, ext: Extension) -> None:
        module_path = Path(self.get_ext_fullpath(ext.name)).resolve()
        # A reused directory would cache tool paths from pip's previous, deleted, environment.
        with tempfile.TemporaryDirectory() as build_directory:
            options = [
                "-DCMAKE_BUILD_TYPE=Release",
                f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={module_path.parent}",
                f"-DPython_EXECUTABLE={sys.executable}",
                f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
                *shlex.split(os.environ.get("CMAKE_ARGS", "")),
            ]
            subprocess.run(
                ["cmake", "-GNinja", "-S", ".", "-B", build_directory, *options], check=True
            )
            subprocess.run(["cmake", "--build", build_directory], check=True)

    def run(self) -> None:
        super().run()
        # Python started in the checkout imports the checkout, which then needs the module too.
        self.copy_extensions_to_source()


setup(ext_modules=[Extension("lagkernels._native", [])], cmdclass={"build_ext": CMakeBuild})
