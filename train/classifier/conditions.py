"""The named conditions of the paper's study, each as the fields of the config that make it."""

from typing import Any

_SA = {"attention_type": "self", "branch_norm": "none", "gate": "none"}
_TCA = _SA | {"attention_type": "tca"}
_RMS = _TCA | {"branch_norm": "rms"}
_CLT: dict[str, Any] = {"gate": "clt"}
_CLTE = _CLT | {"load_weights": [1.0, 0.0, 0.0]}  # a load of attention entropy alone

CONDITIONS: dict[str, dict[str, Any]] = {
    "sa": _SA,
    "sa-clt": _SA | _CLT,
    "tca": _TCA,
    "tca-clt": _TCA | _CLT,
    "tca-rms": _RMS,
    "tca-rms-clt": _RMS | _CLT,
    "tca-rms-fixed": _RMS | {"gate": "fixed"},
    "sa-clte": _SA | _CLTE,
    "tca-clte": _TCA | _CLTE,
    "tca-rms-clte": _RMS | _CLTE,
    "sa-rms": _SA | {"branch_norm": "rms"},
    "tca-layernorm": _TCA | {"branch_norm": "layer"},
    "tca-rms-qk": _RMS | {"branch_norm_scope": "qk"},
    "tca-rms-v": _RMS | {"branch_norm_scope": "v"},
    "tca-rms-clt-detached": _RMS | _CLT | {"detach_load": True},
}
# A fixed gate takes the mean budgets of an adaptive model, which must therefore be trained first.
CALIBRATED_BY = {"tca-rms-fixed": "tca-rms-clt"}
