"""Exporting a classifier to ONNX, for serving without torch."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from ...classification.running import is_multi_label
from ...common.files import write_json
from ...common.loading import Model, Name, Tokenizer, load_config, load_model, load_tokenizer, plain_backend
from ...common.messages import log
from ...common.options import takes_keywords
from ...configuration import TCAConfig
from ...errors import InputError, as_input_error
from ..options import ExportOptions
from ..run_folder import require_vacant

INPUTS = ("input_ids", "attention_mask", "token_type_ids")
OUTPUTS = ("logits", "probabilities")
GRAPH = "model.onnx"
TOLERANCE = 1e-3  # of a probability, between torch and onnxruntime
TRACED = ["One text.", "Another text, which is a little longer.", "A third."]
CHECKED = [["Word"], ["", "Many words, of which some are rare: 3.14159, naïve, 東京. " * 8]]  # batches of other shapes


class _Served(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model(input_ids, attention_mask, token_type_ids, return_dict=True).logits
        return logits, logits.sigmoid() if is_multi_label(self.model.config) else logits.softmax(-1)


@takes_keywords(ExportOptions)
def export_onnx(model: Name, output: str | Path, *, options: ExportOptions) -> Path:
    """Write a classifier as `model.onnx`, with its tokenizer and labels, to a new folder. Return the model's path.

    The batch and the length are dynamic. Nothing is written unless onnxruntime gives what torch does.
    """
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise InputError("Exporting needs three more packages: pip install onnx onnxruntime onnxscript")
    folder = Path(output)
    if folder.is_file():
        raise InputError(f"{folder} is a file. Choose a new or empty folder.")
    if folder.exists():
        require_vacant(folder)
    kind = load_config(model, revision=options.revision).model_type
    if kind != TCAConfig.model_type:
        raise InputError(f"Only a cogformers classifier can be exported, and {model} is a {kind}.")
    served = _Served(load_model(AutoModelForSequenceClassification, model, revision=options.revision)).eval()
    tokenizer = load_tokenizer(model, revision=options.revision)
    config = served.model.config
    max_length = min(tokenizer.model_max_length, config.max_position_embeddings)

    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(".partial", dir=folder) as scratch:
        staged = Path(scratch)
        _write_graph(served, _inputs(TRACED, tokenizer, config, max_length), staged / GRAPH)
        batches = [_inputs(texts, tokenizer, config, max_length) for texts in CHECKED]
        log.info("onnxruntime's probabilities are torch's within %.0e.", _checked(served, staged / GRAPH, batches))
        _write_tokenizer(tokenizer, max_length, staged / "tokenizer.json")
        write_json(staged / "labels.json", [config.id2label[index] for index in range(config.num_labels)])
        for file in staged.iterdir():
            file.replace(folder / file.name)
    return folder / GRAPH


def _inputs(texts: list[str], tokenizer: Tokenizer, config: TCAConfig, max_length: int) -> tuple[Tensor, ...]:
    pairs = texts[::-1] if config.text_pairs else None
    batch = tokenizer(texts, pairs, padding=True, truncation=True, max_length=max_length, return_token_type_ids=True)
    return tuple(torch.tensor(batch[name]) for name in INPUTS)


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """It warns of its own internals, and of torchvision, and prints the whole graph when it fails."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logger.setLevel(level)


def _write_graph(served: _Served, inputs: tuple[Tensor, ...], path: Path) -> None:
    with torch.no_grad(), as_input_error():
        served(*inputs)  # The gate checks its tables at its first call, which cannot be traced.
    shapes = [{0: "batch", 1: "length"} for _ in INPUTS]
    try:
        with torch.no_grad(), _quiet_exporter():
            program = torch.onnx.export(
                served, inputs, input_names=INPUTS, output_names=OUTPUTS, dynamic_shapes=shapes, verbose=False
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise InputError(f"torch cannot export this model's encoder: {cause[:200]}") from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
    program.save(path)


def _checked(served: _Served, graph: Path, batches: list[tuple[Tensor, ...]]) -> float:
    """The largest difference between the two models' probabilities."""
    import onnxruntime

    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    differences = []
    for batch in batches:
        (theirs,) = session.run(["probabilities"], {name: x.numpy() for name, x in zip(INPUTS, batch, strict=True)})
        with torch.no_grad():
            differences.append(np.abs(theirs - served(*batch)[1].numpy()).max())
    largest = float(np.max(differences))
    if not largest <= TOLERANCE:
        raise InputError(f"This model cannot be exported: in onnxruntime its probabilities differ by {largest:.2g}.")
    return largest


def _write_tokenizer(tokenizer: Tokenizer, max_length: int, path: Path) -> None:
    """So that the `tokenizers` library alone truncates and pads."""
    backend = plain_backend(tokenizer)
    backend.enable_truncation(max_length)
    backend.enable_padding(pad_id=tokenizer.pad_token_id, pad_token=tokenizer.pad_token)
    backend.save(str(path))
