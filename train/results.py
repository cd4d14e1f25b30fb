"""What a run measured."""

from dataclasses import dataclass, field

Metrics = dict[str, float]
_TEST_COUNTS = ("test_rows_", "test_texts_")


@dataclass
class RunResults:
    training: Metrics = field(default_factory=dict)  # Trainer's loss and speed, and counts of the data's rows
    validation: Metrics = field(default_factory=dict)
    test: Metrics = field(default_factory=dict)

    def flat(self) -> Metrics:
        """As Trainer names metrics, and as all_results.json holds them: `eval_accuracy`, `test_accuracy`."""
        validation = {f"eval_{name}": value for name, value in self.validation.items()}
        test = {f"test_{name}": value for name, value in self.test.items()}
        return self.training | validation | test

    @classmethod
    def from_flat(cls, metrics: Metrics) -> "RunResults":
        results = cls()
        for name, value in metrics.items():
            if name.startswith("eval_"):
                results.validation[name.removeprefix("eval_")] = value
            elif name.startswith("test_") and not name.startswith(_TEST_COUNTS):
                results.test[name.removeprefix("test_")] = value
            else:
                results.training[name] = value
        return results
