"""May this command write here, and what is done already? One protocol for every --out.

A command owns only what it wrote. An output folder has a list of those files, and nothing that is
not on it is ever replaced or deleted. A lock keeps a second job out. The operating system frees it
when the job ends in any way, so a killed job never blocks its rerun.

Rank 0 does all the writing. Every rank calls `begin`.
"""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import Enum, auto
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout  # it comes with torch

from vlmkit import files, format1, identity, ranks
from vlmkit.errors import InputError

FORMAT = 2
SETTINGS = "settings.json"
OWNED = ".dadpo-files.json"
LOCK = ".dadpo-lock"
STAGING = ".dadpo-staging"
WORK_FINISHED = "finished"  # marks a work folder that stays after its file was written


class Output(NamedTuple):
    """A folder that a command wants to write."""

    folder: Path
    command: str
    settings: dict  # what decides the result; work under other settings is another run
    notes: dict  # recorded with them, but free to change on a resume
    overwrite: bool
    last_file: str  # it is written last, so it marks the work as finished
    other_files: Sequence[str] = ()  # known ahead, so that a clash is found before any work


class Plan(Enum):
    START = auto()
    RESUME = auto()
    FINISHED = auto()
    REPLACE = auto()


def extend(output: Output, settings: dict, notes: dict) -> Output:
    """With what is known only once the model is loaded."""
    return output._replace(settings=output.settings | settings, notes=output.notes | notes)


def read_settings(folder: Path) -> dict:
    """What one of our commands recorded in the folder. Another program's file counts as none."""
    if not (folder / SETTINGS).is_file():
        return {}
    settings = files.read_json(folder / SETTINGS)
    if "format" not in settings or "versions" not in settings:
        return {}
    return format1.upgrade_settings(settings) if settings["format"] == 1 else settings


def settings_to_resume(output: Output) -> dict:
    """Those of the run that this job will take up, if there is one."""
    return {} if output.overwrite else read_settings(output.folder)


# ---- The decision ----


def differences(stored: dict, wanted: dict) -> list[str]:
    as_recorded = json.loads(files.json_text(wanted))
    changes = []
    for key, value in as_recorded.items():
        if stored.get(key) != value and key not in stored.get("unrecorded", ()):
            changes.append(f"{key} was {stored.get(key)}, is {value}")
    return changes


def refuse_another_run(out: Path, changes: list[str]) -> None:
    if changes:
        advice = "choose another --out, or --overwrite"
        raise InputError(f"{out} holds another run ({'; '.join(changes)}); {advice}")


def plan_output(stored: dict, output: Output, finished: bool) -> Plan:
    """What to do with a folder whose recorded settings are `stored`. All else is refused."""
    if not stored:
        return Plan.START
    if stored["written_by"] != output.command:
        owner = stored["written_by"]
        raise InputError(f"{output.folder} holds the results of {owner}; choose another --out")

    changes = differences(stored, output.settings)
    if output.overwrite:
        # A job with --overwrite in its command, killed and run again, resumes like any other.
        same_images = not differences(stored, {"images": output.notes.get("images")})
        same_job = stored["overwrite"] and same_images and not changes
        same_code = stored["versions"].get("scripts") == identity.code_hash()
        return Plan.RESUME if same_job and same_code and not finished else Plan.REPLACE

    if changes:  # hashes decide, but names say more
        names = {key: output.notes[key] for key in ("model", "max_tiles") if output.notes.get(key)}
        refuse_another_run(output.folder, changes + differences(stored, names))
    return Plan.FINISHED if finished else Plan.RESUME


def decide(output: Output) -> Plan:
    stored = read_settings(output.folder)
    ours = owned(output.folder)
    if ours and not stored and not files.read_json(output.folder / OWNED).get("clearing"):
        advice = "put it back, or choose another --out"
        raise InputError(f"{output.folder} holds results but has lost its {SETTINGS}; {advice}")
    plan = plan_output(stored, output, finished=output.last_file in ours)
    if plan is not Plan.FINISHED:
        refuse_foreign(output.folder, [SETTINGS, output.last_file, *output.other_files])
    return plan


def check(output: Output) -> None:
    """Refuse now, before a model is loaded, what `begin` would refuse. Writes nothing."""
    if ranks.rank() == 0:
        refuse_if_locked(output.folder / LOCK, output.folder)
        decide(output)


@contextmanager
def begin(output: Output) -> Iterator[Plan]:
    """Hold the folder for this job. Unless there is work to keep, clear it and record the job."""
    if ranks.rank() > 0:
        yield ranks.gather(Plan.START)[0]
        return
    with locked(output.folder / LOCK, output.folder):
        plan = decide(output)
        if plan in (Plan.START, Plan.REPLACE):
            remove_all(output.folder)
            write(output.folder, SETTINGS, files.json_text(recorded_settings(output)))
        ranks.gather(plan)
        yield plan


def recorded_settings(output: Output) -> dict:
    versions = {"scripts": identity.code_hash()}
    for package in "torch", "transformers", "safetensors", "pillow":
        versions[package] = version(package)
    header = {"format": FORMAT, "written_by": output.command, "overwrite": output.overwrite}
    return header | output.notes | output.settings | {"versions": versions}


@contextmanager
def locked(lock_path: Path, out: Path) -> Iterator[None]:
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(lock_path, timeout=1)
    try:
        lock.acquire()
    except Timeout as error:
        raise InputError(f"another job is writing {out}; wait, or choose another --out") from error
    try:
        yield
    finally:
        with suppress(OSError):  # Windows removes it on release, and not before
            lock_path.unlink()
        lock.release()


def refuse_if_locked(lock_path: Path, out: Path) -> None:
    if lock_path.exists():
        with locked(lock_path, out):
            pass


# ---- An --out that is one file ----


def check_file(out: Path, inputs: Iterable[Path], overwrite: bool) -> None:
    if out.is_dir() or out.resolve() in [path.resolve() for path in inputs]:
        raise InputError(f"--out {out} must be a file, and not one that is read")
    if out.exists() and not overwrite:
        raise InputError(f"{out} exists; choose another --out, or --overwrite")


def file_lock(out: Path) -> Path:
    return out.with_name(f".{out.name}{LOCK}")


@contextmanager
def begin_file(out: Path, inputs: Iterable[Path], overwrite: bool) -> Iterator[None]:
    """Hold one file for a command that runs in one process and has no work to resume."""
    with locked(file_lock(out), out):
        check_file(out, inputs, overwrite)
        yield


def work_folder(out: Path) -> Path:
    return Path(f"{out}.unfinished")


def work_output(out: Path, command: str, overwrite: bool) -> Output:
    """It needs no settings, since a journal has them in the key of each result."""
    return Output(work_folder(out), command, {}, {}, overwrite, WORK_FINISHED)


@contextmanager
def begin_work(out: Path, command: str, overwrite: bool) -> Iterator[Path]:
    """Hold one file for a command that resumes, by holding a folder beside it for its journal.

    Once the file is written, clear that folder with `remove_all`.
    """
    folder = work_folder(out)
    if ranks.rank() > 0:
        with begin(work_output(out, command, overwrite)):
            yield folder
        return
    with locked(file_lock(out), out):
        try:
            with begin(work_output(out, command, overwrite)):
                yield folder
        finally:
            if listed(folder) == [SETTINGS]:  # no work was begun
                remove_all(folder)
            with suppress(OSError):  # it stays while there is anything in it
                folder.rmdir()


# ---- The files that we own ----


def listed(folder: Path) -> list[str]:
    """The files that our command wrote or is about to write, by their paths from `folder`.

    A folder may come from anyone, so its list must not lead out of it.
    """
    if (folder / OWNED).exists():
        names = files.require(folder / OWNED, files.read_json(folder / OWNED), "files", kind=list)
    else:
        names = format1.written_files(folder, read_settings(folder))
    root = folder.resolve()
    return [name for name in names if (folder / name).parent.resolve().is_relative_to(root)]


def owned(folder: Path) -> list[str]:
    """Those that are there."""
    return [name for name in listed(folder) if (folder / name).is_file()]


def in_the_way(path: Path) -> InputError:
    cause = "is in the way, and this command did not write it"
    return InputError(f"{path} {cause}; move it, or choose another --out")


def refuse_foreign(folder: Path, names: Iterable[str]) -> None:
    ours = set(owned(folder))
    for name in names:
        if name not in ours and os.path.lexists(folder / name):
            raise in_the_way(folder / name)


def record_owned(folder: Path, names: Iterable[str]) -> None:
    files.write_atomic(folder / OWNED, files.json_text({"files": sorted(set(names))}))


def reserve(folder: Path, names: Sequence[str]) -> None:
    """List files as ours, just before they are written."""
    refuse_foreign(folder, names)
    record_owned(folder, [*listed(folder), *names])


def write(folder: Path, name: str, content: str | bytes | Iterable[str]) -> None:
    reserve(folder, [name])
    files.write_atomic(folder / name, content)


def delete(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        (folder / name).unlink(missing_ok=True)
        for subfolder in Path(name).parents[:-1]:
            with suppress(OSError):  # it goes with the last file in it
                (folder / subfolder).rmdir()


def remove(folder: Path, names: Iterable[str]) -> None:
    """Delete those of the files that are ours.

    They leave the list only when all are gone, so after a kill the same call finishes the job.
    """
    unwanted = set(names).intersection(listed(folder))
    if unwanted:
        delete(folder, sorted(unwanted))
        record_owned(folder, set(listed(folder)) - unwanted)


def remove_all(folder: Path) -> None:
    ours = owned(folder)
    if ours:
        files.write_atomic(folder / OWNED, files.json_text({"files": ours, "clearing": True}))
        # The settings go first, so that a half-cleared folder passes for no one's run.
        delete(folder, sorted(ours, key=lambda name: name != SETTINGS))
    (folder / OWNED).unlink(missing_ok=True)


def stage(folder: Path) -> Path:
    """An empty folder, for files that a library or another rank names. `publish` moves them."""
    shutil.rmtree(folder / STAGING, ignore_errors=True)
    (folder / STAGING).mkdir()
    return folder / STAGING


def publish(folder: Path, subfolder: str = "", last: str = "") -> list[str]:
    """Move the staged files into place, the one called `last` after the others."""
    staged = sorted((folder / STAGING).iterdir(), key=lambda path: (path.name == last, path.name))
    names = [Path(subfolder, path.name).as_posix() for path in staged]
    reserve(folder, names)
    (folder / subfolder).mkdir(exist_ok=True)
    for path, name in zip(staged, names):
        os.replace(path, folder / name)
    (folder / STAGING).rmdir()
    return names
