"""The result of verifying a project or a bundle."""

from dataclasses import dataclass, field

from oddmill.errors import OddmillError


@dataclass
class VerificationReport:
    """The fields are the keys of `oddmill verify --json`.

    Attributes:
        problems: One message for each problem.
        problem_codes: The stable reason code of each of `problems`, in the same order.
        signers: The actor's name for each public key.
        entries: The number of ledger entries that were checked.
        files: The number of files that were checked.
        head: The digest of the last ledger entry.
    """

    problems: list[str] = field(default_factory=list)
    problem_codes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    signers: dict[str, str] = field(default_factory=dict)
    entries: int = 0
    files: int = 0
    head: str | None = None

    def add_problem(self, code: str, message: str) -> None:
        self.problems.append(message)
        self.problem_codes.append(code)

    def remove_duplicates(self) -> None:
        """Drop the repetitions of a problem that several checks have reported."""
        codes = dict(zip(self.problems, self.problem_codes, strict=True))
        self.problems = list(codes)
        self.problem_codes = list(codes.values())

    def add_error(self, error: OddmillError) -> None:
        """Record `error` as a problem, with its code."""
        self.add_problem(error.code, str(error))
