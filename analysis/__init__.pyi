from .lm.surprisal_tables import surprisal as surprisal
from .lm.surprisal_tables import surprisal_chunks as surprisal_chunks
from .predictions import explain as explain
from .predictions import predict as predict
from .predictions import predict_chunks as predict_chunks
from .reading.fit import reading_times as reading_times
from .report.inspection import inspect_models as inspect_models
