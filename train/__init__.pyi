from .classifier import train_classifier as train_classifier
from .demo import run_demo as run_demo
from .hub import push as push
from .lm import train_lm as train_lm
from .study import run_study as run_study
from .tca_trainer import TCATrainer as TCATrainer
from .wm_trainer import WMTrainer as WMTrainer
