"""With no cluster, a RefitJob's file steers the rendezvous in the operator's place."""

import logging
from pathlib import Path

from kuberefit.errors import RefitError
from kuberefit.net.protocol import DEFAULT_SET, is_held, target_of
from kuberefit.rendezvous import spec, yaml_file
from kuberefit.rendezvous.directory import observe
from kuberefit.rendezvous.directory.directory import Directory
from kuberefit.rendezvous.steering import by_set

log = logging.getLogger(__name__)


class SpecFollower:
    """Steers a directory by a file. Call look() and steer() by turns. A bad file raises at first.

    Agents that watch no RefitJob take the newest commit, so only a target that is held is named.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            content = yaml_file.read(path)
            self._steering = self._applied = spec.parse(content)
        except RefitError as error:
            raise RefitError(f"Cannot use {path}: {error}.") from None
        # What the file had at the last look, or why it could not be read.
        self._seen: bytes | str = content
        # The last of those that stood still.
        self._taken: bytes | str = content
        self._refusal = ""
        self._targets: dict[str, int] = {}
        # Then the targets are those that an earlier rendezvous held.
        self._held_since_the_start = True

    def look(self) -> None:
        """Read the file. An edit counts once it stands still, since half a file can be valid."""
        before = self._seen
        try:
            self._seen = yaml_file.read(self._path)
        except RefitError as error:
            self._seen = str(error)
        if self._seen != before or self._seen == self._taken:
            return
        self._taken = self._seen
        try:
            if isinstance(self._taken, str):
                raise RefitError(self._taken)
            self._steering, self._refusal = spec.parse(self._taken), ""
            log.info("Following the new spec in %s", self._path)
        except RefitError as error:
            self._refusal = f"Cannot use {self._path}: {error}. The last good spec still holds."

    def steer(self, directory: Directory) -> None:
        """Set the policy, on the directory's thread so that no commit slips past a suspension."""
        steering = self._steering
        unpinned = self._hold(directory) if steering.policy.hold_target else ""
        self._held_since_the_start &= steering.policy.hold_target
        problem = self._refusal or unpinned
        self._targets = {n: at for n, at in self._targets.items() if is_held(steering.policy, n)}
        self._applied, policy = steering, steering.policy_for(self._targets)
        if not directory.has_policy or policy != directory.policy:
            directory.set_policy(policy)
        if problem and problem != directory.spec_problem:
            log.error("%s", problem)
        directory.spec_problem = problem

    def _hold(self, directory: Directory) -> str:
        """Move the targets as the operator would have. Return why a pin cannot be followed."""
        fleet = observe.fleet(directory)
        if fleet.settling:
            return ""
        self._targets = {n: at for n, at in self._targets.items() if n not in fleet.removed}
        for name, each in by_set(fleet).items():
            if self._held_since_the_start and not self._targets.get(name):
                self._targets[name] = target_of(directory.earlier_policy, name)
            for steering in (self._applied, self._steering):
                if commit := steering.new_target(name, self._targets.get(name, 0), each):
                    self._targets[name] = commit.revision
        if (pin := self._steering.policy.pin_revision) in (0, self._targets.get(DEFAULT_SET)):
            return ""
        retained = ", ".join(str(commit.revision) for commit in fleet.retained) or "none"
        return f"Revision {pin} cannot be pinned. Retained revisions: {retained}."
