"""One `ec2e exec`, as steps that its user sends and states that the instance returns.

Input and output go by position, so any step can be lost, doubled or sent again.
"""

from typing import Annotated

from msgspec import Meta, Struct

MAX_COMMAND_BYTES = 64 * 1024
MAX_INPUT_BYTES = 96 * 1024  # in one step
MAX_OUTPUT_BYTES = 128 * 1024  # in one state
POLL_SECONDS = 5.0  # how long an instance keeps a step while it has no news

Position = Annotated[int, Meta(ge=0, le=2**53)]


class ExecStep(Struct, frozen=True, omit_defaults=True):
    session: Annotated[str, Meta(pattern=r"^[0-9a-f]{16,64}\Z")]
    command: tuple[bytes, ...] = ()  # only in the first step
    input_at: Position | None = None  # where `input` starts. Without it, the step asks for output.
    input: Annotated[bytes, Meta(max_length=MAX_INPUT_BYTES)] = b""  # empty: the end of the input
    output_at: Position = 0  # how many pieces the user has
    kill: bool = False


class OutputPiece(Struct, frozen=True, array_like=True):
    is_stderr: bool
    data: bytes


class ExecState(Struct, frozen=True, omit_defaults=True):
    input_taken: Position = 0
    input_closed: bool = False
    output: tuple[OutputPiece, ...] = ()  # from the step's `output_at`
    status: Annotated[int, Meta(ge=0, le=255)] | None = None  # as a shell gives it; only with the last output
    problem: Annotated[str, Meta(max_length=2000)] = ""  # in place of a status
