"""What one release can do that the first could not. A baked image outlives releases, so both sides say.

The names travel in messages, so they never change. An agent that names none is of the first release.
"""

from ec2e.protocol.work import Work

FIRST_RELEASE = "0.1.0"

MOUNT_UNDER_SCRATCH = "mount-under-scratch"
INSTANCE_STORE = "instance-store"
BOOT_SCRIPT = "boot-script"
OF_AGENT = (
    BOOT_SCRIPT,
    MOUNT_UNDER_SCRATCH,
    INSTANCE_STORE,
)
SHARED_PATHS = "shared-paths"  # an agent has it only where its image has FUSE

# The first release drops a whole report for one failure cause that it does not know.
ANY_CAUSE = "any-cause"
OF_BROKER = (ANY_CAUSE,)


def needed_by(work: Work) -> frozenset[str]:
    """An agent that lacks one of these would ignore part of the work, and run the job anyway."""
    uses = {
        MOUNT_UNDER_SCRATCH: work.container and work.container.mount_under_scratch,
        SHARED_PATHS: work.files.shared_paths,
    }
    return frozenset(ability for ability, used in uses.items() if used)
