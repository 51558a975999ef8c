"""The whole method in minutes on a CPU, with no data to download: `make demo`.

It draws one coloured shape a scene and asks whether some shape is there. Shown a red circle, SmolVLM-256M often agrees
that there is a red square. The real score.py, train.py and eval.py then run on those scenes.
"""

import argparse
import json
import random
import shlex
import subprocess
import sys
from pathlib import Path

from PIL import Image, ImageDraw

import eval as evaluation
import score

COLOURS = ["red", "green", "blue", "yellow", "purple", "black"]
SHAPES = ["circle", "square", "triangle"]


def draw_scene(rng: random.Random, path: Path) -> list[str]:
    """Returns the name of what was drawn, then of the two other shapes in its colour."""
    image = Image.new("RGB", (512, 512), "white")
    draw, colour, shapes = ImageDraw.Draw(image), rng.choice(COLOURS), rng.sample(SHAPES, 3)
    x, y, radius = rng.randint(110, 400), rng.randint(110, 400), rng.randint(60, 100)
    if shapes[0] == "circle":
        draw.circle((x, y), radius, fill=colour)
    else:
        draw.regular_polygon((x, y, radius), 4 if shapes[0] == "square" else 3, fill=colour)
    image.save(path)
    return [f"a {colour} {shape}" for shape in shapes]


def write_data(out: Path, train_scenes: int, test_scenes: int, seed: int) -> None:
    """Preference pairs on some scenes, and questions in POPE's layout on others."""
    (out / "images").mkdir(parents=True, exist_ok=True)
    rng, pairs, questions = random.Random(seed), [], []
    for name in (f"train-{i}.png" for i in range(train_scenes)):
        there, absent, _ = draw_scene(rng, out / "images" / name)
        texts = [  # as many prefer yes as no, so that always saying no does not win
            (f"Is there {there} in the image?{evaluation.SHORT}", "Yes.", "No."),
            (f"Is there {absent} in the image?{evaluation.SHORT}", "No.", "Yes."),
            ("What is in the image?", f"{there.capitalize()}.", f"{absent.capitalize()}."),
        ]
        pairs += [dict(zip(("image", "prompt", "chosen", "rejected"), (name, *pair))) for pair in texts]
    for name in (f"test-{i}.png" for i in range(test_scenes)):
        for asked, label in zip(draw_scene(rng, out / "images" / name), ("yes", "no", "no")):
            questions.append({"image": name, "text": f"Is there {asked} in the image?", "label": label})
    numbered = ({"question_id": i} | question for i, question in enumerate(questions, start=1))
    score.write_whole(out / "pairs.jsonl", [evaluation.json_lines(pairs)])
    score.write_whole(out / "pope" / "coco_pope_adversarial.json", [evaluation.json_lines(numbered)])


def run_script(script: str, *args: object, torchrun: bool = False) -> None:
    words = [str(arg) for arg in args]
    print(f"\n$ {'torchrun --standalone' if torchrun else 'python'} {script} {shlex.join(words)}", flush=True)
    launcher = ["-m", "torch.distributed.run", "--standalone"] if torchrun else []
    if subprocess.run([sys.executable, *launcher, Path(score.__file__).with_name(script), *words]).returncode:
        raise score.InputError(f"{script} failed")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default="runs/demo", help="default: %(default)s")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="default: %(default)s")
    parser.add_argument("--clip", default="ViT-B-32-quickgelu", help="default: %(default)s")
    parser.add_argument("--train-scenes", type=score.positive, default=32, help="three pairs each (%(default)s)")
    parser.add_argument("--test-scenes", type=score.positive, default=30, help="three questions each (%(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="for the scenes (%(default)s)")
    args = parser.parse_args(argv)
    out = args.out / f"seed-{args.seed}-{args.train_scenes}-{args.test_scenes}"  # the same name, the same scenes
    write_data(out, args.train_scenes, args.test_scenes, args.seed)

    model = "--model", args.model, "--max-tiles", 1, "--images", out / "images"
    run_script("score.py", "--data", out / "pairs.jsonl", *model, "--clip", args.clip, "--out", out / "scored.jsonl")
    recipe = "--batch-size", 8, "--lr", 2e-5  # a dozen steps need a far higher rate than the paper's 5,600
    run_script("train.py", "--data", out / "scored.jsonl", *recipe, "--out", out / "run", torchrun=True)
    run_script("eval.py", "pope", "--data", out / "pope", *model, "--out", out / "before")
    run_script("eval.py", "pope", "--data", out / "pope", *model, "--adapter", out / "run", "--out", out / "after")

    print(f"\n{args.test_scenes} held-out scenes   hallucination   recall   F1")
    for name in "before", "after":
        m = json.loads((out / name / "metrics.json").read_text("utf-8"))["adversarial"]
        print(f"{name:18} {evaluation.percent(m['fp'], m['fp'] + m['tn']):14.1f}% {m['recall']:7.1f}% {m['f1']:5.1f}")
    print(f"Hallucination is the share of absent shapes that the model says are there. Everything is in {out}")


if __name__ == "__main__":
    score.run(main)
