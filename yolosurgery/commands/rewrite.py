"""The `rewrite` function, which has no command line."""

from yolosurgery.commands.entry_points import takes
from yolosurgery.options import LiveRewriteOptions
from yolosurgery.pipeline.live import LiveRewrite
from yolosurgery.results import Conversion


@takes(LiveRewriteOptions)
def rewrite(options: LiveRewriteOptions) -> Conversion:
    """Rewrite a live model in place, with its EMA and optimizer. The options are those of `convert`.

    A model in training needs `optimizer`, and one that has a ModelEMA needs `ema`, if only as None.
    If anything fails, including the parity check, all three are left as they were.
    """
    return LiveRewrite(options).run()
