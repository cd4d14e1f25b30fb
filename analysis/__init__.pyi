from .inspection import inspect_models as inspect_models
from .predictions import explain as explain
from .predictions import predict as predict
from .predictions import predict_chunks as predict_chunks
from .reading_fit import reading_times as reading_times
from .surprisal_tables import surprisal as surprisal
from .surprisal_tables import surprisal_chunks as surprisal_chunks
