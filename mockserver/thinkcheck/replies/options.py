"""The mock's options. `MockServer`, the pytest marker, pyproject.toml and the command line all share these names."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thinkcheck.pipeline.options import PipelineOptions, convert_names
from thinkcheck.replies.scenarios import UNSCRIPTED, Scenario, find_scenario
from thinkcheck.replies.script_queue import ScriptFile
from thinkcheck.replies.wall_clock import WallClock

type HistorySource = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(kw_only=True, eq=False, repr=False)
class Settings(PipelineOptions):
    #: The tools that the mock may call; `"*"` for all. `[]` skips the tool scenarios.
    tools: Collection[str] | None = None
    #: The scenario to run when nothing is scripted.
    scenario: str | Scenario | None = None
    #: A JSON or YAML file of scripted replies, which is reloaded whenever it changes.
    script_file: str | os.PathLike[str] | None = None
    #: Saved conversations whose signatures are valid where they stand: request bodies, or paths that `audit` reads.
    history: HistorySource | Sequence[HistorySource] = ()
    #: Varies the generated texts and ids. Signatures stay valid under any seed.
    seed: int = 0
    #: The maximum number of tool calls in one run, since a tool can start a sub-agent.
    max_tool_calls: int = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        self.tools = None if self.tools is None else convert_names("tools", self.tools)
        if self.scenario is not None:
            find_scenario(self.scenario)
        if type(self.seed) is not int:
            raise TypeError(f"`seed` must be an integer, not {self.seed!r}.")
        if type(self.max_tool_calls) is not int or self.max_tool_calls < 0:
            raise ValueError(f"`max_tool_calls` must be a non-negative integer, not {self.max_tool_calls!r}.")
        self.loaded_script = None if self.script_file is None else ScriptFile(Path(self.script_file))
        self.history_sources = list_history_sources(self.history)
        self.clock = WallClock()
        self.was_prompt_count_read = False

    @property
    def prompt_count(self) -> int:
        """How many prompts the scenario needs. A test that reads it must send that many."""
        self.was_prompt_count_read = True
        return self.get_scenario().prompt_count

    def get_scenario(self) -> Scenario:
        return UNSCRIPTED if self.scenario is None else find_scenario(self.scenario)


def list_history_sources(history: object) -> list[HistorySource]:
    sources: list[Any] = list(history) if isinstance(history, list | tuple) else [history]
    if not all(isinstance(source, str | os.PathLike | Mapping) for source in sources):
        raise TypeError("`history` must be a path or a request body, or a list of those.")
    return sources
