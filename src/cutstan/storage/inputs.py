"""The inputs of a run, and the compatibility check between revisions of one run directory."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from cutstan._version import __version__
from cutstan.execution.hashing import SAMPLER_VERSION, ContentHasher
from cutstan.metadata import ModelMetadata
from cutstan.plan import Plan
from cutstan.settings import Settings


@dataclass(frozen=True)
class RunInputs:
    """The content of inputs.json: the settings, and hashes of everything else."""

    cutstan_version: str
    sampler_version: int
    settings: Mapping[str, Any]
    model_hash: str
    cut_hash: str
    data_hashes: Mapping[str, str]  # by variable
    upstream_hashes: Mapping[str, str]  # by stage with external draws
    stage_keys: Mapping[str, str]  # by stage: its key in the task store

    @staticmethod
    def from_plan(
        plan: Plan, metadata: ModelMetadata, settings: Settings, stage_keys: Mapping[str, str], hasher: ContentHasher
    ) -> "RunInputs":
        """`hasher` is the one that computed `stage_keys`, so that it reuses the digests of the data arrays."""
        compute_digest = hasher.compute_digest
        return RunInputs(
            cutstan_version=__version__,
            sampler_version=SAMPLER_VERSION,
            settings=replace(settings, threads=None).to_json(),
            model_hash=compute_digest(metadata.source).hex(),
            cut_hash=compute_digest(metadata.cut.to_dict()).hex(),
            data_hashes={name: compute_digest(value).hex() for name, value in metadata.data.items()},
            upstream_hashes={stage.name: stage_keys[stage.name] for stage in plan.stages if stage.kind == "supplied"},
            stage_keys=stage_keys,
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "cutstan": self.cutstan_version,
            "sampler": self.sampler_version,
            "settings": self.settings,
            "model": self.model_hash,
            "cut": self.cut_hash,
            "data": self.data_hashes,
            "upstream": self.upstream_hashes,
            "stages": self.stage_keys,
        }

    @staticmethod
    def from_json(values: Mapping[str, Any]) -> "RunInputs":
        """Raises KeyError, TypeError, ValueError or CutstanError if `values` is malformed."""
        return RunInputs(
            cutstan_version=values["cutstan"],
            sampler_version=values["sampler"],
            settings=Settings.from_json(dict(values["settings"])).to_json(),
            model_hash=values["model"],
            cut_hash=values["cut"],
            data_hashes=dict(values["data"]),
            upstream_hashes=dict(values["upstream"]),
            stage_keys=dict(values["stages"]),
        )

    def is_same_run(self, other: "RunInputs") -> bool:
        return replace(self, cutstan_version=other.cutstan_version) == other

    def find_shared_stages(self, stored: "RunInputs") -> list[str]:
        return [name for name, key in self.stage_keys.items() if stored.stage_keys.get(name) == key]

    def find_incompatibility(self, stored: "RunInputs") -> str | None:
        """Describes why these inputs cannot be a revision of `stored`, or returns None if they can."""
        for name in ("seed", "draws", "chains", "child_draws", "engine"):
            if self.settings[name] != stored.settings[name]:
                return f"{name} = {stored.settings[name]}, not {self.settings[name]}"
        if changed_names := _format_changed_names(stored.data_hashes, self.data_hashes):
            return f"other data: {changed_names} changed"
        release = f"cutstan {stored.cutstan_version}"
        if self.sampler_version != stored.sampler_version:
            return f"{release}, whose draws differ from this one's (cutstan.load still opens it)"
        if changed_names := _format_changed_names(stored.upstream_hashes, self.upstream_hashes):
            return f"other upstream draws for {changed_names}"
        if self.find_shared_stages(stored):
            return None
        if (self.model_hash, self.cut_hash) != (stored.model_hash, stored.cut_hash):
            difference = "another cut" if self.model_hash == stored.model_hash else "another program"
            return f"{difference}, and no module's draws would stay the same"
        if self.settings != stored.settings:
            return f"other sampler options: {_format_options(stored.settings)}, not {_format_options(self.settings)}"
        if self.upstream_hashes.keys() != stored.upstream_hashes.keys():
            return f"upstream draws for {', '.join(stored.upstream_hashes) or 'no module'}"
        return f"{release}, which wrote other programs for the modules (cutstan.load still opens it)"


def _format_changed_names(old_hashes: Mapping[str, str], new_hashes: Mapping[str, str]) -> str:
    return ", ".join([name for name, digest in old_hashes.items() if new_hashes.get(name, digest) != digest][:10])


def _format_options(settings: Mapping[str, Any]) -> str:
    options_by_prefix = {"": settings["defaults"]} | {
        f"{name}.": options for name, options in settings["modules"].items()
    }
    assignments = [
        f"{prefix}{name}={str(value)[:40]}"
        for prefix, options in options_by_prefix.items()
        for name, value in options.items()
    ]
    return " ".join(assignments) or "the defaults"
