"""Whether an environment does what its table says, judged by who defines `step` and `reset`."""

from typing import Any

# These pass on actions, rewards and starts as they are. A time limit is no part of a model.
_LIBRARIES = {"gym", "gymnasium", "stable_baselines3"}
_FAITHFUL = {
    *("Env", "Wrapper", "OrderEnforcing", "PassiveEnvChecker", "TimeLimit", "Autoreset"),
    *("ObservationWrapper", "DelayObservation", "FrameStackObservation", "TimeAwareObservation"),
    *("HumanRendering", "Monitor", "RecordEpisodeStatistics", "RecordVideo", "RenderCollection"),
}


def check_described(env: Any, source: Any) -> None:
    """Raise unless the table of `source`, the innermost environment, describes `env`."""
    name = type(source).__name__
    if getattr(source, "fickle_passenger", False):
        raise ValueError(f"the table of {name} omits the fickle passenger; make it without one.")
    for method in ("step", "reset"):
        layer = env
        while layer is not source:
            if _definers(layer, method):
                raise ValueError(
                    f"the wrapper {type(layer).__name__} overrides {method}, which the table of "
                    f"{name} cannot show; pass env.unwrapped, and make any change to the model "
                    "with replace."
                )
            layer = getattr(layer, "env", source)
        # The first definition is taken to be the one that the table was written for.
        if len(definers := _definers(source, method)) > 1:
            raise ValueError(
                f"{definers[0]} overrides the {method} of {definers[-1]}, which its table P cannot "
                "show; if P and the start still hold, pass them alone, as "
                "types.SimpleNamespace(P=..., initial_state_distrib=...)."
            )


def _definers(layer: Any, method: str) -> list[str]:
    """Who defines `method` and may change what happens, from the last to do so to the first."""
    patched = [f"this {type(layer).__name__}"] * (method in getattr(layer, "__dict__", ()))
    return patched + [
        kind.__name__
        for kind in type(layer).__mro__
        if method in vars(kind)
        and not getattr(vars(kind)[method], "__isabstractmethod__", False)
        and not (kind.__name__ in _FAITHFUL and kind.__module__.partition(".")[0] in _LIBRARIES)
    ]
