"""Running a script until a chosen moment, and killing it there.

A moment is a count of lines run or of changes to the disk, never a time, so each kill lands where
it did before. Runs are forked from a process that has imported the libraries, since importing takes
far longer than a tiny run.
"""

import gc
import io
import itertools
import json
import multiprocessing
import os
import random
import resource
import signal
import sys
import traceback
from collections import Counter
from contextlib import suppress
from functools import cache
from multiprocessing import forkserver
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from downloads import write_pope
from helpers import ROOT, command_line, read_rows
from torch.optim.optimizer import register_optimizer_step_pre_hook

import eval as evaluation
import score
import train
from vlmkit import adapters, cli

FORKS = multiprocessing.get_context("forkserver")
SCRIPTS = {"score": score, "train": train, "eval": evaluation}
TRACED = {str(path): path.name for path in [*ROOT.glob("*.py"), *ROOT.glob("vlmkit/*.py")]}
FINAL = {"score": "scored.jsonl", "train": adapters.WEIGHTS, "eval": "metrics.json"}
SAVE_EVERY = 2
SEED = int(os.environ.get("KILL_SEED", 0))  # another one tries other moments


@cache
def start_fork_server():
    models = [
        f"transformers.models.{name}.modeling_{name}" for name in ("llava", "llama", "clip", "auto")
    ]
    FORKS.set_forkserver_preload(
        [
            __name__,
            "open_clip",
            "torch.utils.tensorboard",
            "transformers.models.auto.processing_auto",
            *models,
        ]
    )
    # The server does not get our sys.path. Results must repeat to the bit, so no GPU is used.
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path), CUDA_VISIBLE_DEVICES=""):
        forkserver.ensure_running()


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


class Watcher:
    """Lists a run's moments, from its first batch or change to `out`, and acts at `moment`.

    ("line", file and line, n)   die before that line runs for the n-th time
    ("change", what, n)          die before the n-th opening to write, renaming or removal of a file
    ("batch", n)                 die before the n-th batch, or optimizer step
    ("write", n, size)           die when the n-th file that is written reaches that size
    ("full", n, size)            the same, but the write fails, as on a full disk
    """

    def __init__(self, out, moment):
        self.out, self.moment, self.seen, self.moments = out, moment, Counter(), []
        self.writing = None

    def reach(self, *place):
        self.seen[place] += 1
        self.moments.append((*place, self.seen[place]))
        if self.moments[-1] == self.moment:
            die()

    def trace(self, frame, event, _):
        if name := TRACED.get(frame.f_code.co_filename):
            if event == "line" and self.seen:
                self.reach("line", f"{name}:{frame.f_lineno}")
            return self.trace

    def audit(self, event, args):
        opens = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        if not (opens or event in ("os.rename", "os.remove", "os.rmdir")):
            return
        path = str(args[0])
        if not path.startswith(self.out) or "tfevents" in path:  # TensorBoard has its own thread
            return
        self.note_write()
        self.reach("change", event)
        if opens:
            number = self.seen["change", event]
            self.writing = (
                number,
                path,
                os.path.getsize(path) if args[2] & os.O_APPEND and os.path.exists(path) else 0,
            )
            if self.moment and self.moment[:2] in [("write", number), ("full", number)]:
                signal.signal(signal.SIGXFSZ, die if self.moment[0] == "write" else signal.SIG_IGN)
                resource.setrlimit(resource.RLIMIT_FSIZE, (self.moment[2],) * 2)

    def note_write(self):
        if self.writing:
            (number, path, before), self.writing = self.writing, None
            if (grown := os.path.getsize(path) - before) > 0:
                self.moments += [
                    ("write", number, before + int(share * grown)) for share in (0.1, 0.45, 0.8)
                ]


def run_rank(script, argv, out, env, moment, patch, units, pipe):
    gc.freeze()  # or a collection would copy every page of the libraries
    os.environ.update(env)
    sys.stdout = sys.stderr = io.StringIO()  # a file would count against the limit on file sizes
    module, watcher, code = SCRIPTS[script], Watcher(out, moment), 1
    passes = itertools.count(1)

    def count_unit(*_):
        units.value += 1
        watcher.reach("batch")

    def count_batch(module, _):
        if type(module).__name__ == "LlavaMultiModalProjector" and next(passes) > 1:  # not start-up
            count_unit()

    if script == "train":
        register_optimizer_step_pre_hook(count_unit)
    else:
        torch.nn.modules.module.register_module_forward_pre_hook(count_batch)
    multiprocessing.current_process().daemon = False  # so that it may have data workers
    multiprocessing.set_start_method("fork", force=True)
    if patch:
        patch()
    sys.addaudithook(watcher.audit)
    if moment == "list" or (moment and moment[0] == "line"):
        sys.settrace(watcher.trace)
    try:
        cli.run(lambda: module.main(argv))
        code = 0
    except SystemExit as error:
        print(error)
    except Exception:
        traceback.print_exc()
    sys.settrace(None)
    pipe.send((sys.stdout.getvalue(), watcher.moments))
    os._exit(code)


def run(script, out, flags, ranks=1, moment=None, victim=0, everyone=False, patch=None):
    """Run a script to its end, or the rank `victim` to `moment`. `everyone` dies with it."""
    start_fork_server()
    out.mkdir(exist_ok=True)
    target = out / FINAL[script] if script == "score" else out
    argv = command_line(*["pope"] * (script == "eval"), out=target, **flags)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)  # torchrun's part
    meeting = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    started = []
    for rank in range(ranks):
        env = meeting | {"RANK": str(rank), "WORLD_SIZE": str(ranks)} if ranks > 1 else {}
        units, (ours, theirs) = FORKS.RawValue("i"), FORKS.Pipe(duplex=False)
        fate = (moment, patch) if rank == victim or moment == "list" else (None, None)
        process = FORKS.Process(
            target=run_rank, args=(script, argv, str(out), env, *fate, units, theirs), daemon=True
        )
        process.start()
        theirs.close()
        started.append(
            SimpleNamespace(process=process, pipe=ours, units=units, output="", moments=[])
        )
    try:
        for rank in sorted(started, key=lambda rank: rank is not started[victim]):
            if everyone and rank is not started[victim]:
                rank.process.kill()
            assert rank.pipe.poll(300), "a rank hangs"
            with suppress(EOFError, OSError):  # it was killed
                rank.output, rank.moments = rank.pipe.recv()
            rank.process.join()
    finally:
        for rank in started:
            rank.process.kill()
    return [
        SimpleNamespace(
            code=rank.process.exitcode,
            units=rank.units.value,
            output=rank.output,
            moments=rank.moments,
        )
        for rank in started
    ]


def results(script, out):
    """The files that a run is for, without the times in them, and the names of all that it left."""
    names = {
        "score": [],
        "train": ["adapter_config.json"],
        "eval": ["answers.jsonl", "counts.jsonl"],
    }[script]
    found = {name: (out / name).read_bytes() for name in [FINAL[script], *names]}
    found["names"] = set()
    for path in out.rglob("*"):
        if not path.name.startswith(("journal-", "events.")):  # each start adds its own
            found["names"].add(path.relative_to(out).as_posix())
    if script == "train":
        for path in [*out.glob("held-out-*"), *out.glob("checkpoint-*/*.safetensors")]:
            found[path.relative_to(out).as_posix()] = path.read_bytes()
        found["log"] = [
            {k: v for k, v in row.items() if "second" not in k}
            for row in read_rows(out / "log.jsonl")
        ]
    return found


def assert_nothing_is_half_written(script, out, whole):
    if (final := out / FINAL[script]).exists():
        assert final.read_bytes() == whole[FINAL[script]]
    for path in out.glob("*.json"):
        assert json.loads(path.read_text())


def assert_finishes_alike(script, out, flags, stopped, plain, whole):
    assert_nothing_is_half_written(script, out, whole)
    again = run(script, out, flags, len(plain))
    assert [rank.code for rank in again] == [0] * len(plain), again[0].output
    assert results(script, out) == whole
    for first, second, once in zip(stopped, again, plain):
        assert first.units + second.units <= once.units + (SAVE_EVERY if script == "train" else 1)


def draw(moments, kind, count):
    """Places are drawn first and visits second, or most kills would land in some inner loop."""
    rng, places = random.Random(SEED), {}
    for moment in moments:
        if moment[0] == kind:
            places.setdefault(moment if kind == "change" else moment[:2], []).append(moment)
    return [
        rng.choice(visits) for visits in rng.sample([*places.values()], min(count, len(places)))
    ]


def make_commands(pairs, scored, models, clip, folder):
    """Each script's flags: five batches, six steps over two epochs, and three batches."""
    both = {"model": models("llava15"), "micro_batch_size": 1}
    pope = write_pope(folder)
    recipe = {"batch_size": 3, "epochs": 2, "lr": 1e-3, "lora_rank": 4, "save_every": SAVE_EVERY}
    return {
        "score": both | {"data": pairs, "clip": clip},
        "train": recipe | {"data": scored},
        "eval": both | {"data": pope, "images": pairs.parent, "max_new_tokens": 2},
    }
