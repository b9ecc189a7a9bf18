"""Writes a plan as plain Stan programs, their data and a manifest, to be run without cutstan."""

import json
import os
import re
from collections.abc import Collection, Iterator
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from cutstan._util.files import PathLike, create_directory, write_output
from cutstan.analysis.passes.simplify import NameGenerator
from cutstan.errors import CutstanError
from cutstan.plan import Plan, Stage, Variable
from cutstan.storage.layout import read_json_if_valid
from cutstan.storage.output_guard import INPUT_SUFFIXES, OutputGuard
from cutstan.syntax.ast import Call, Conditional, If, While
from cutstan.syntax.traversal import walk
from cutstan.translation.translation import Translation

MANIFEST_FILE = "manifest.json"
# Stan functions with these prefixes select or rearrange the elements of a container.
_SLICING_PREFIXES = ("append_", "block", "col", "csr_", "cumulative", "head", "row", "segment", "sub_", "tail")
# Manifests of release 0.2.0 have no checksums. The programs that they list begin with one of these comments.
_GENERATED_HEADER = re.compile(rb"// (Module |Evaluates the |The prior_only parameters|What no data inform)")


class StandaloneFiles:
    """The generated files of one translation, and their output directory."""

    def __init__(self, translation: Translation, directory: PathLike) -> None:
        if not translation.has_data:
            _reject_data_dependent_partition(translation)
        self._directory = Path(directory)
        self._contents, self._manifest = _build_files(translation)
        previous_manifest = read_json_if_valid(self._directory / MANIFEST_FILE)
        self._previous_manifest = (
            previous_manifest if {"joint_program", "formula", "stages"} <= previous_manifest.keys() else {}
        )
        checksums = self._previous_manifest.get("checksums")
        self._previous_checksums = checksums if isinstance(checksums, dict) else {}

    def check_paths(self, input_paths: Collection[PathLike]) -> None:
        """Rejects the directory if writing would replace any file but those of an earlier translation."""
        guard = OutputGuard(input_paths)
        for name in (*self._contents, MANIFEST_FILE):
            guard.check_files([self._directory / name], () if self._is_replaceable(name) else INPUT_SUFFIXES)

    def write(self) -> list[Path]:
        create_directory(self._directory)
        # Programs of earlier translations stay listed, so that a later translation may replace them.
        checksums = {
            name: value for name, value in self._previous_checksums.items() if os.path.isfile(self._directory / name)
        }
        checksums |= {name: _compute_checksum(text) for name, text in self._contents.items() if name.endswith(".stan")}
        manifest = json.dumps(self._manifest | {"checksums": checksums}, indent=2) + "\n"
        contents = self._contents | {MANIFEST_FILE: manifest.encode()}
        for name, content in contents.items():
            write_output(self._directory / name, content)
        return [self._directory / name for name in contents]

    def _is_replaceable(self, name: str) -> bool:
        """Whether cutstan wrote the existing file `name`. A program must also be unedited."""
        if name == MANIFEST_FILE:
            return bool(self._previous_manifest)
        try:
            content = (self._directory / name).read_bytes() if os.path.isfile(self._directory / name) else b""
        except OSError:
            return False
        if content == self._contents[name]:
            return True
        if not name.endswith(".stan"):
            stem = name.removesuffix(".data.json")
            return name in self._list_previous_files("data") or f"{stem}.stan" in self._previous_checksums
        if "checksums" in self._previous_manifest:
            return self._previous_checksums.get(name) == _compute_checksum(content)
        return name in self._list_previous_files("program") and bool(_GENERATED_HEADER.match(content))

    def _list_previous_files(self, key: str) -> list[Any]:
        stages = self._previous_manifest.get("stages")
        return [stage.get(key) for stage in stages if isinstance(stage, dict)] if isinstance(stages, list) else []


def _compute_checksum(content: bytes) -> str:
    return sha256(content).hexdigest()


def _build_files(translation: Translation) -> tuple[dict[str, bytes], dict[str, Any]]:
    """Returns the content of each program and data file by name, and the manifest."""
    plan, name_generator = translation.plan, NameGenerator(())
    name_generator.used_names.add("manifest")
    program_files: dict[str, str] = {}  # by the program's text
    contents, stages, interface = {}, [], _StageInterface(plan)
    for stage in plan.stages:
        stem = name_generator.make_unique(re.sub(r"[^a-z0-9]+", "_", stage.name.lower()).strip("_")[:60] or "module")
        if stage.program not in program_files:
            is_shared = sum(other.program == stage.program for other in plan.stages) > 1
            program_stem = name_generator.make_unique(stem.rpartition("_")[0] or stem) if is_shared else stem
            program_files[stage.program] = f"{program_stem}.stan"
            contents[f"{program_stem}.stan"] = stage.program.encode()
        entry: dict[str, Any] = {"name": stage.name, "kind": stage.kind, "program": program_files[stage.program]}
        if translation.has_data:
            entry["data"] = f"{stem}.data.json"
            values = {**stage.data, **{stage_input.name: stage_input.template for stage_input in stage.inputs}}
            contents[entry["data"]] = (json.dumps(values, default=lambda value: value.tolist()) + "\n").encode()
        entry |= {"takes": [*interface.describe_inputs(stage)], "hands_on": [*interface.describe_outputs(stage)]}
        stages.append(entry)
    manifest = {"joint_program": translation.name, "formula": translation.factorisation.formula(), "stages": stages}
    return contents, manifest


class _StageInterface:
    """Builds the manifest entries for a stage's inputs and outputs.

    An entry for part of a variable has `elements`: pairs of a label in the joint program and one in the stage's
    program.
    """

    def __init__(self, plan: Plan) -> None:
        self.labels, self.stage_by_column = plan.get_labels(), np.full(plan.column_count, "", object)
        self.variables = [variable for variable in plan.variables for _ in range(variable.size)]
        for stage in plan.stages:
            self.stage_by_column[stage.output_columns] = stage.name

    def describe_inputs(self, stage: Stage) -> Iterator[dict[str, Any]]:
        for binding in stage.inputs:
            entry = self._build_entry(binding.name, binding.template.shape, binding.positions, binding.columns)
            yield entry | {"from": list(dict.fromkeys(self.stage_by_column[binding.columns]))}

    def describe_outputs(self, stage: Stage) -> Iterator[dict[str, Any]]:
        for binding in stage.outputs:
            shape = self.variables[binding.columns[0]].shape
            if f"{binding.name}_skip" in stage.data:
                shape = (int(stage.data[f"n_{binding.name}"]), *shape[1:])
            yield self._build_entry(binding.name, shape, binding.positions, binding.columns)

    def _build_entry(self, name: str, shape: tuple[int, ...], positions: Any, columns: Any) -> dict[str, Any]:
        variable = self.variables[columns[0]]
        entry: dict[str, Any] = {"variable": variable.name, "as": name}
        if len(columns) < variable.size or any(self.variables[column] is not variable for column in columns):
            local_labels = Variable(name, shape, 0).get_labels()
            entry["elements"] = [
                [self.labels[column], local_labels[position]]
                for column, position in zip(columns, positions, strict=True)
            ]
        return entry


def _reject_data_dependent_partition(translation: Translation) -> None:
    """Branches, indices and zeros in the data can change which module a parameter belongs to."""
    trace, program = translation.trace, translation.trace.program
    density_nodes = list(walk((program.functions, program.transformed_parameters, program.model)))
    has_matrix = any(len(trace.scope.types[declaration.name].sizes) == 2 for declaration in program.data)
    has_selection = any(
        type(node) in (If, While, Conditional) or (type(node) is Call and node.name.startswith(_SLICING_PREFIXES))
        for node in density_nodes
    )
    for factor in translation.factorisation.factors:
        for block in factor.given:
            variable_nodes = trace.parameters[translation.structure.node_variables[block]]
            if has_selection or has_matrix or trace.dataflow.has_imprecise_index:
                name = variable_nodes.name
                cause = f"Which module infers {name} may depend on the data, through a branch, an index or a matrix."
                raise CutstanError(cause, variable_nodes.declaration.location, "Give the data.")
