"""The names of a classifier's metrics, apart from the libraries that compute them, which take seconds to import."""

GREATER_IS_BETTER = {"accuracy": True, "macro_f1": True, "log_loss": False, "calibration_error": False, "brier": False}
