"""Train Transformers architectures that no test names for a step, and compare with PyTorch.

The rule: take each model type for causal, masked or sequence-to-sequence text or for classifying
images, in the order of the SHA-256 of its name. Pass over one that the tests have, and one whose
tiny config is too large or fails a step in PyTorch itself. A step must also be finite there, and
the same when repeated, since random layers cannot be compared.

Run: python -m adapters_tests.pytorch.survey [how many] [how many to skip first]
"""

import collections
import hashlib
import itertools
import math
import sys
import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

from adapters_tests.pytorch import architectures as tiny
from adapters_tests.pytorch.reference import assert_trains_alike, stepped

TASKS = {
    tiny.images: auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    tiny.causal: auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    tiny.masked: auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    tiny.translation: auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
MOST_PARAMS = 30_000_000


def candidates():
    makers = {kind: make for make, kinds in TASKS.items() for kind in kinds}  # The last task wins.
    kinds = makers.keys() - tiny.ARCHITECTURES.keys()
    for kind in sorted(kinds, key=lambda kind: hashlib.sha256(kind.encode()).digest()):
        try:
            with torch.device("meta"):
                if makers[kind](kind)[0].num_parameters() > MOST_PARAMS:
                    continue
            torch.manual_seed(0)
            net, batch = makers[kind](kind)
            losses = {stepped(net, lambda net, b=batch: net(**b).loss)[1] for _ in range(2)}
        except Exception:
            continue
        if len(losses) == 1 and math.isfinite(*losses):
            yield kind, net, batch


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    count, skipped = map(int, [*sys.argv[1:], *["20", "0"][len(sys.argv) - 1 :]])
    results = collections.Counter()
    for kind, net, batch in itertools.islice(candidates(), skipped, skipped + count):
        try:
            assert_trains_alike(net, batch)
            result, why = "right", ""
        except Exception as error:
            result = "WRONG" if isinstance(error, AssertionError) else "refused"
            why = " ".join(str(error).split())[:400]
        results[result] += 1
        print(kind, result, why, flush=True)
    print(dict(results))
