"""Routes: weighted sums of many earlier states. Start with `definition.py`, which the rest only makes faster."""

from .autograd import History as History
from .autograd import Sources as Sources
from .definition import Routing as Routing
from .definition import StackedHistory as StackedHistory
from .definition import StackedSources as StackedSources
from .definition import spread as spread
