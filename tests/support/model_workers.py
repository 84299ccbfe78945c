"""What the tests of stored models run on each of several ranks."""

from collections import Counter

from ncp.analysis.eval.evaluation import evaluate
from ncp.errors import InputError
from ncp.model.storage.folder import ModelFolder
from ncp.train.distributed.ranks import join_ranks
from ncp.train.loop import train


def train_and_count_reads(recipe):
    read, plain = Counter(), ModelFolder._read

    def counted(self, stored, rows=None):
        tensor = plain(self, stored, rows)
        read[stored] += tensor.numel()
        return tensor

    ModelFolder._read = counted  # this is a process of its own
    train(recipe)
    return read


def evaluate_on_ranks(request):
    """Returns the results, or the message."""
    with join_ranks() as ranks:
        try:
            return evaluate(request, ranks)
        except InputError as error:
            return str(error)
