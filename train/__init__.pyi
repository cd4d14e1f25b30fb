from .classifier.trainer import TCATrainer as TCATrainer
from .classifier.training import train_classifier as train_classifier
from .demo import run_demo as run_demo
from .lm.trainer import WMTrainer as WMTrainer
from .lm.training import train_lm as train_lm
from .publish.convert import convert as convert
from .publish.hub import push as push
from .study.runner import run_study as run_study
