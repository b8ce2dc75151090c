"""Which vLLM a recording ran, and how to name that very one again."""

from dataclasses import dataclass, field

from harness.record.format import TargetFields
from harness.targets.names import COMMUNITY, commit_in, is_commit, release_of, short


@dataclass(frozen=True)
class Build:
    spec: str
    version: str
    additions: tuple[str, ...] = ()
    # An image that is built on each host has another id on each, and so tells nothing.
    image: str | None = None
    packages: int = field(default=0, compare=False)  # a hash, valid within this process
    patches: tuple[str, ...] = ()  # their digests
    patch_sources: tuple[str, ...] = field(default=(), compare=False)

    @classmethod
    def of(cls, target: TargetFields) -> "Build":
        digest = target.get("image_digest") or ""
        return cls(
            str(target["spec"]),
            str(target["version"]),
            tuple(target.get("additions") or ()),
            digest if "@" in digest else None,
            hash(frozenset(target.get("packages", {}).items())),
            tuple(patch["digest"] for patch in target.get("patches") or ()),
            tuple(patch["source"] for patch in target.get("patches") or ()),
        )

    def is_same_as(self, other: "Build | None") -> bool:
        """Down to its dependencies."""
        return other is not None and (self, self.packages) == (other, other.packages)

    @property
    def is_fixed(self) -> bool:
        """A checkout or a local image can change and keep both its name and its version."""
        return bool(self._base_revision or (self.image and not self.spec.startswith("python:")))

    @property
    def is_release(self) -> bool:
        return release_of(self.spec) is not None

    @property
    def revision(self) -> str | None:
        """The release or the commit, if this is a build that a search can have too."""
        return None if self.patches else self._base_revision

    @property
    def _base_revision(self) -> str | None:
        if self.is_release or is_commit(self.spec):
            return self.spec
        is_nightly = "nightly" in self.spec and not self.spec.startswith("python:")
        return commit_in(self.version) if is_nightly else None

    @property
    def channel(self) -> str:
        """The same for the builds that one job gets from night to night."""
        kind = COMMUNITY * self.spec.startswith(COMMUNITY) + ("release" * self.is_release or "main")
        return " patch ".join([kind if self._base_revision else self.spec, *self.patches])

    @property
    def pinned(self) -> str:
        """For `--vllm`. `nightly` and an image's tag will have moved by the morning."""
        if self.patch_sources and self.patch_sources[0].startswith("pr:"):
            return self.patch_sources[0]
        stays = self.is_release or is_commit(self.spec) or self.spec.startswith("python:")
        if self.image and not stays:
            return f"image:{self.image}"
        revision = self._base_revision
        return revision if revision and is_commit(revision) else self.spec

    def __str__(self) -> str:
        name = self.spec if self.is_release else self.version
        if is_commit(self.spec) and self.spec[:7] not in name:
            name += f" ({short(self.spec)})"
        patches = [f"patch {digest}" for digest in self.patches if digest not in name]
        return " with ".join([name, *self.additions, *patches])
