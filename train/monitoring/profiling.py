"""A profiler trace of a few steps, for Perfetto or chrome://tracing."""

from pathlib import Path

from torch.profiler import profile

from ...files import writing

STEPS = 3


class StepProfiler:
    def __init__(self, first_step: int | None, folder: Path) -> None:
        self.first_step, self.folder = first_step, folder
        self.profile: profile | None = None

    def before(self, step: int) -> None:
        if step == self.first_step:
            self.profile = profile(record_shapes=True)
            self.profile.start()
        elif self.first_step is not None and step == self.first_step + STEPS:
            self.close()

    def close(self) -> None:
        if self.profile is not None:
            self.profile.stop()
            with writing(self.folder):
                self.folder.mkdir(exist_ok=True)
                self.profile.export_chrome_trace(str(self.folder / f"step-{self.first_step}.json.gz"))
            self.profile = None
