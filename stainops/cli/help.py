"""Help in groups: the commands by task, and a long list of options by subject."""

from collections import defaultdict
from typing import Any

from typer.core import TyperCommand, TyperGroup

_LONG_LIST = 12  # A command with fewer options shows them as one list.
_OTHER = "Other options"

# An option has the same subject in every command. The subjects are shown in this order.
_SUBJECTS = {
    "What to make": "reference match outputs delete_outputs size stride mpp max_enlargement name pixels "
    "layout prune reset dry_run",
    "The schedule": "cron timezone port tiles",
    "The encoder": "encoder weights precision batch_size trust_remote_code",
    "Which tiles": "index any_tiles min_tissue max_pen max_folds max_artefacts max_fat max_faint "
    "min_sharpness focus_samples focus_search",
    "What to compare": "compare sample",
    "Tables and centres": "table column sheet keep_columns centre_from",
    "Labels": "target target_kind event annotations annotated_only background rename min_label",
    "Splits": "patient_from splits hold_out folds whole_centres reshuffle",
    "Pre-cut patches": "patches group_patches small_slides",
    "Fitting the stains": "method region prior p residual",
    "Changing a dataset": "accept redo like moved_from",
    "Where it runs": "engine address workers task_timeout",
}
_SUBJECT_OF = {name: subject for subject, names in _SUBJECTS.items() for name in names.split()}

_Sections = dict[str, list[tuple[str, str]]]


class GroupedCommands(TyperGroup):
    """The program, whose help lists each command under its task, which is its `rich_help_panel`."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        sections: _Sections = defaultdict(list)
        width = max(map(len, self.commands))
        for name, command in self.commands.items():
            assert isinstance(command, TyperCommand)
            sections[command.rich_help_panel or ""].append((name.ljust(width), command.short_help or ""))
        _write(sections, formatter)


class GroupedOptions(TyperCommand):
    """A command whose help lists its options by subject, if it has many."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        if len(parameters := self.get_params(ctx)) < _LONG_LIST:
            super().format_options(ctx, formatter)
            return
        sections: _Sections = {heading: [] for heading in ("Arguments", *_SUBJECTS, _OTHER)}
        for parameter in parameters:
            if record := parameter.get_help_record(ctx):
                is_argument = parameter.param_type_name == "argument"
                subject = "Arguments" if is_argument else _SUBJECT_OF.get(parameter.name or "", _OTHER)
                sections[subject].append(record)
        _write(sections, formatter)


def _write(sections: _Sections, formatter: Any) -> None:
    for heading, lines in sections.items():
        if lines:
            with formatter.section(heading):
                formatter.write_dl(lines)
