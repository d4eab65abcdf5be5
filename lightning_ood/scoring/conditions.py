"""What serving must have in common with calibration for the false-alarm rate to hold."""

from dataclasses import dataclass, field


@dataclass
class Conditions:
    """Each was found by trying the change on validation rows. What made no difference is not noted."""

    precision: str | None = None  # in which the watched layers were computed
    requested_precision: str | None = None  # of the weights and the Trainer; the model may choose another inside
    harmful_precisions: dict[str, float] = field(default_factory=dict)  # with the share of inliers that they flag
    pads_left: bool = False
    side_matters: bool = False
    padded_lengths: list[int] | None = None  # the shortest, a typical and the longest, if the length matters

    def objection(self, precision: str) -> str | None:
        """Say why a precision will not do, or return None if it will."""
        if precision not in self.harmful_precisions:
            return None
        return (
            f"the scorer was calibrated in the precision {self.precision}, and in {precision} it would flag about "
            f"{self.harmful_precisions[precision]:.0%} of the in-distribution rows"
        )
