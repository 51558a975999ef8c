"""A training run's folder and reference model: starting, resuming, checkpoints and the end."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

from vlmkit import (
    adapters,
    checkpoints,
    files,
    identity,
    models,
    next_steps,
    outputs,
    ranks,
    run_log,
    steps,
)
from vlmkit.adapters import Adapter
from vlmkit.errors import InputError, refuse_rows
from vlmkit.models import VLM, ModelChoice
from vlmkit.outputs import Output, Plan
from vlmkit.ranks import print0
from vlmkit.steps import BadPair, Step
from vlmkit.training_data import Example, TrainingData

# The flags that decide what is learnt. The model and the data count by their content. All other
# flags alter the weights by rounding at most, so they may change on a resume.
RECIPE = (
    "beta",
    "plain_dpo",
    "anchor",
    "lr",
    "warmup",
    "batch_size",
    "epochs",
    "max_steps",
    "max_grad_norm",
    "lora_rank",
    "lora_alpha",
    "seed",
    "group_by_image",
    "hold_out",
)
EVAL_EVERY = 200
NEW_ROUND = "new-round.safetensors"  # in a checkpoint, what trains on top of an earlier adapter


class Schedule(NamedTuple):
    steps: list[list[Example]]
    save_every: int
    eval_every: int | None  # None without held-out pairs
    keep_checkpoints: bool

    def saves_after(self, step: int) -> bool:
        return step % self.save_every == 0 and step < len(self.steps)

    def evaluates_after(self, step: int) -> bool:
        if self.eval_every is None:
            return False
        will_be_ranked = self.keep_checkpoints and self.saves_after(step)
        return step % self.eval_every == 0 or step == len(self.steps) or will_be_ranked


class Trainable(NamedTuple):
    """What trains."""

    state: checkpoints.State  # what this rank needs to resume
    adapter: Adapter | None  # None in full fine-tuning, where each rank has its own state
    earlier_adapter: Adapter | None  # the frozen one underneath


class Run(NamedTuple):
    folder: Path
    schedule: Schedule
    trainable: Trainable
    log: run_log.Log
    copies: list[str]  # the files that make a checkpoint usable by itself
    steps_done: int
    was_finished: bool


# ---- Before the first step ----


def check_output(flags: dict, trains: str = "lora", last_file: str = adapters.WEIGHTS) -> Output:
    """The run that the flags describe. A folder that holds another is refused now."""
    if flags["eval_every"] and not flags["hold_out"]:
        raise InputError("--eval-every would do nothing without --hold-out")
    settings = {key: flags[key] for key in RECIPE if key in flags}
    settings |= {"trains": trains, "data_hash": identity.file_hash(flags["data"])}
    notes = flags | {"split_by": "photo"}
    other_files = [run_log.LOG, run_log.PHOTOS]
    output = Output(
        flags["out"], "train", settings, notes, flags["overwrite"], last_file, other_files
    )
    outputs.check(output)
    if flags["tensorboard"]:
        run_log.require_tensorboard()
    return output


def load_frozen_model(
    choice: ModelChoice, data: TrainingData, output: Output, device: torch.device
) -> VLM:
    """By default the model that scored the pairs, set up as it was then."""
    scoring = data.examples[0].scoring
    choice = choice._replace(dtype=choice.dtype or outputs.settings_to_resume(output).get("dtype"))
    if not (choice.name or choice.adapter):
        choice = choice._replace(name=scoring.get("model"))
    scoring_adapter = Path(scoring["adapter"]) if scoring.get("adapter") else None
    as_scored = choice._replace(
        adapter=choice.adapter or scoring_adapter,
        dtype=choice.dtype or scoring.get("dtype"),
        max_tiles=choice.max_tiles or scoring.get("max_tiles"),
        max_length=choice.max_length or scoring.get("max_length"),
    )

    name = models.resolve(choice).name
    for source in name, as_scored.adapter:
        if source and Path(source).resolve().is_relative_to(output.folder.resolve()):
            raise InputError(f"--out must not hold {source}, which the run starts from")
    photos = [example.image for example in data.examples]
    if name != scoring.get("model"):
        # Another model's adapter, precision and tiles are not this one's. But it may be the scoring
        # model under a new name, which only its weights can tell.
        vlm = models.load_vlm(choice, device, photos)
        same_base = vlm.base_hash is not None and vlm.base_hash == scoring.get("base_hash")
        is_scorer = same_base or vlm.id.weights == scoring.get("weights")
        if not is_scorer or models.resolve(as_scored) == vlm.choice:
            return vlm
        del vlm  # two copies may not fit
    return models.load_vlm(as_scored, device, photos)


def make_schedule(planned: list[list[Example]], output: Output, vlm: VLM) -> Schedule:
    """The steps, with when to save and to evaluate, as the run's flags say."""
    flags = output.notes
    if not flags["group_by_image"]:
        steps.suggest_grouping(planned, vlm.encoder)
    if flags["keep_checkpoints"] and flags["save_every"] >= len(planned):
        cause = f"the run has {len(planned)} step(s), and --save-every is {flags['save_every']}"
        raise InputError(f"--keep-checkpoints would keep nothing: {cause}")
    # A resumed run must not delete the checkpoints that it was told to keep before.
    keep = flags["keep_checkpoints"] or outputs.settings_to_resume(output).get("keep_checkpoints")
    eval_every = (flags["eval_every"] or EVAL_EVERY) if flags["hold_out"] else None
    return Schedule(planned, flags["save_every"], eval_every, bool(keep))


def lora_state(vlm: VLM, optimizer: torch.optim.AdamW, rank: int, alpha: float) -> Trainable:
    adapter = adapters.in_training(vlm.model, rank, alpha)
    earlier = vlm.adapter
    if earlier and adapter.copied_modules:
        raise InputError("the projector cannot train on top of an adapter; merge that first")
    state = {
        NEW_ROUND if earlier else adapters.WEIGHTS: adapter.tensors,
        checkpoints.OPTIMIZER: checkpoints.optimizer_state(optimizer, adapter.tensors),
    }
    return Trainable(state, adapter, earlier)


def whole_adapter(trainable: Trainable) -> Adapter:
    """One adapter for the base model, with the earlier one in it."""
    assert trainable.adapter is not None
    if trainable.earlier_adapter:
        return adapters.stack(trainable.earlier_adapter, trainable.adapter)
    return trainable.adapter


def write_companions(folder: Path, vlm: VLM, trainable: Trainable) -> list[str]:
    """What transformers and PEFT need beside the adapter's tensors. Returns the files' names."""
    if trainable.adapter is None:
        return []  # a fine-tuned model gets its own when it is saved
    staging = outputs.stage(folder)
    config = adapters.peft_config(whole_adapter(trainable), str(vlm.choice.name))
    files.write_atomic(staging / adapters.CONFIG, files.json_text(config))
    vlm.encoder.processor.save_pretrained(staging)
    return outputs.publish(folder)


def check_photos_so_far(folder: Path, examples: list[Example], steps_done: int) -> None:
    """Work is taken up only for the photos that it was done on."""
    trained_on: dict[str, str] = {}
    for entry in files.read_appended(folder / run_log.PHOTOS):
        if entry["step"] <= steps_done:
            trained_on |= entry["photos"]
    seen = [example for example in examples if str(example.number) in trained_on]
    found = identity.photo_hashes(example.image for example in seen)
    faults = []
    for example in seen:
        if found[example.image] != trained_on[str(example.number)]:
            faults.append(f"{example.where}: {folder} was trained on another {example.image}")
    refuse_rows(faults, "; give the same photos, or choose another --out")


@contextmanager
def begin(
    output: Output, vlm: VLM, data: TrainingData, schedule: Schedule, trainable: Trainable
) -> Iterator[Run]:
    """Hold the folder, and take up the work that is in it. A bad pair leaves a checkpoint."""
    folder = output.folder
    last_step = len(schedule.steps)
    saved_steps = range(schedule.save_every, last_step, schedule.save_every)
    ahead = [f"checkpoint-{step}/{outputs.SETTINGS}" for step in saved_steps]
    ahead += [f"held-out-{n}.json" for n in range(1, last_step + 1) if schedule.evaluates_after(n)]
    output = output._replace(other_files=[*output.other_files, *ahead])
    output = outputs.extend(output, models.settings(vlm), models.notes(vlm))

    with outputs.begin(output) as plan:
        finished = plan is Plan.FINISHED
        steps_done = last_step if finished else checkpoints.resume(folder, trainable.state)
        check_photos_so_far(folder, data.examples, steps_done)
        copies = [outputs.SETTINGS]
        board = None
        if ranks.rank() == 0:
            if not finished:
                copies += write_companions(folder, vlm, trainable)
                forget_after(folder, steps_done)
            if output.notes["tensorboard"]:
                board = run_log.open_board(folder)
        log = run_log.Log(folder, output.settings["beta"], board)
        run = Run(folder, schedule, trainable, log, copies, steps_done, finished)
        try:
            yield run
        except BadPair as error:
            steps_so_far = ranks.gather(len(list(files.read_appended(folder / run_log.LOG))))[0]
            if steps_so_far:
                save_checkpoint(run, steps_so_far)
            kept = f"The {steps_so_far} step(s) before are kept in {folder}"
            raise InputError(f"{error}\n{kept}") from error
        finally:
            if board:
                board.close()


def forget_after(folder: Path, step: int) -> None:
    checkpoints.cut_log(folder, run_log.LOG, step)
    checkpoints.cut_log(folder, run_log.PHOTOS, step)
    later = [name for number, name in run_log.held_out_files(folder).items() if number > step]
    outputs.remove(folder, later)


# ---- During the run, and at its end ----


def require_finite(grad_norm: float, step: Step) -> None:
    if not math.isfinite(grad_norm):
        rows = "\n".join(example.where for example in step.examples)
        cause = "the loss or its gradient is not finite; stopped before the update"
        raise InputError(f"{cause}. The step held:\n{rows}")


def save_checkpoint(run: Run, step: int) -> None:
    state = run.trainable.state
    if run.trainable.adapter and ranks.rank() > 0:
        state = {}  # all ranks have the same adapter
    elif run.trainable.adapter:
        state = state | {adapters.WEIGHTS: whole_adapter(run.trainable).tensors}
    checkpoints.save(run.folder, step, state, run.copies, run.schedule.keep_checkpoints)


def save_result(run: Run) -> None:
    """Write the adapter, if one trains, and clear away what only a resume needs."""
    if ranks.rank() > 0:
        return
    if run.trainable.adapter and not run.was_finished:
        tensors = whole_adapter(run.trainable).tensors
        outputs.write(run.folder, adapters.WEIGHTS, adapters.to_bytes(tensors))
    # In a finished run too, since a kill may have come between its result and this line.
    checkpoints.remove(run.folder, run.schedule.keep_checkpoints)
    if run.was_finished:
        print0(f"{run.folder} was finished already")
        return
    run_log.print_summary(run.folder, list(checkpoints.saved_files(run.folder)))
    if run.trainable.adapter:
        print0(f"next: {next_steps.audit(run.folder, {})}")
