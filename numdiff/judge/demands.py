"""What a policy asks of a release beyond its tolerances, and what it tells ``check``."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Coverage:
    """Each combination of these must have been measured. No kernels means all; no backends or dtypes, any."""

    kernels: tuple[str, ...] = ()  # Globs.
    backends: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    backward: bool = False


@dataclass(frozen=True)
class Upgrade:
    """A setting of the environment that must differ. The values are globs, or the start of a version."""

    path: str
    old: str = "*"
    new: str = "*"


@dataclass(frozen=True, kw_only=True)
class Demands:
    coverage: tuple[Coverage, ...] = ()
    device: str | None = None  # A torch device type, "gpu", or a part of the device's name.
    upgrades: tuple[Upgrade, ...] = ()
    may_change: tuple[str, ...] = ()  # Globs over the environment's paths.


@dataclass(frozen=True)
class CheckDefaults:
    kernels: tuple[str, ...] = ()
    baseline: str | None = None
